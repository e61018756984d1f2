#include "base/log.h"
#include "base/system.h"
#include "base/units.h"
#include "cli/command.h"
#include "cli/print_report.h"
#include "workflow/quantize_job.h"

namespace bitsmith {

namespace {

class QuantizeCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {
        {"SOURCE", &job_.source, "A folder or a Hugging Face name: BF16, F16, F32 or FP8", true},
        {"-o,--output", &job_.output, "The folder to write"},
        {"--revision", &job_.revision, "The branch, tag or commit of a Hugging Face name"},
        {"--recipe", &job_.recipe, "mixed-4bit (the default), mixed-4bit-clip, or a recipe file"},
        {"--bits", &job_.bits, "One width for all that mlx-lm quantizes, in place of a recipe: 2, 3, 4, 5, 6 or 8"},
        {"--group-size", &job_.group_size, "With --bits: 32, 64 (the default) or 128"},
        {.names = "--method",
         .target = &job_.method,
         .help = "For every class; by default the recipe's, else search",
         .choices = {"rtn", "clip", "search", "calibrated"}},
        {.names = "--calibration",
         .target = &job_.calibration,
         .help = "Text or chats, .txt or .jsonl; implies calibrated",
         .value_name = "FILE"},
        {"--calibration-tokens", &job_.calibration_tokens, "How many tokens to calibrate on"},
        {.names = "--target-size",
         .target = &target_size_,
         .help = "Measure, then choose the best bits that fit",
         .value_name = "SIZE"},
        {"--target-bpw", &job_.target_bits_per_weight, "The same, in bits per weight"},
        {.names = "--max-decode-size",
         .target = &max_decode_size_,
         .help = "With a target: the most weight bytes that one token may read",
         .value_name = "SIZE"},
        {.names = "--set",
         .target = &job_.overrides,
         .help = "Override the modules that match; may be repeated",
         .value_name = "PATTERN=BITS[/GROUP]",
         .one_value_each = true},
        {.names = "--dtype",
         .target = &job_.dtype,
         .help = "For scales and unquantized tensors; by default the source's",
         .choices = {"bfloat16", "float16"}},
        {"--keep-vision", &job_.keep_vision, "Carry the vision tower along, for LM Studio and mlx-vlm"},
        {.names = "--max-memory", .target = &max_memory_, .help = "Stay within this much memory", .value_name = "SIZE"},
        {"--overwrite", &job_.overwrite, "Replace a model in the output folder"},
        {"--dry-run", &job_.dry_run, "Read headers only, and print the bits, the size and what the run needs"},
        {"--json", &json_, "Print the report as JSON"},
    };
  }

  void run(Backend& backend) override {
    if (target_size_) job_.target_bytes = parse_size(*target_size_, "--target-size");
    if (max_decode_size_) job_.max_decode_bytes = parse_size(*max_decode_size_, "--max-decode-size");
    if (max_memory_) job_.max_memory = parse_size(*max_memory_, "--max-memory");
    const double start = monotonic_seconds();
    print_report(run_quantize(job_, backend), json_);
    if (job_.dry_run) return;
    note("wrote {} in {}, peak memory {}", job_.output, format_duration(monotonic_seconds() - start),
         format_size(peak_memory_bytes()));
  }

 private:
  QuantizeJob job_;
  std::optional<std::string> target_size_, max_decode_size_, max_memory_;
  bool json_ = false;
};

const RegisterCommand<QuantizeCommand> kQuantizeCommand(
    "quantize", "Make a stock MLX checkpoint from a Hugging Face model",
    "bitsmith quantize HuggingFaceTB/SmolLM2-135M-Instruct -o smol-4bit");

}  // namespace

}  // namespace bitsmith
