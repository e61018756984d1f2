#include "base/log.h"
#include "base/system.h"
#include "base/units.h"
#include "cli/model_flags.h"
#include "cli/print_report.h"
#include "workflow/quantize_job.h"

namespace bitsmith {

namespace {

class QuantizeCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    return flags_.arguments(
        job_,
        {
            {"--recipe", &job_.recipe,
             "mixed-4bit (the default), mixed-4bit-clip, a recipe file or a build's bitsmith.json"},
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
            {.names = "--target-size",
             .target = &target_size_,
             .help = "Measure, then choose the best bits that fit",
             .value_name = "SIZE"},
            {"--target-bpw", &job_.target_bits_per_weight, "The same, in bits per weight"},
            {"--json", &json_, "Print the report as JSON"},
        });
  }

  void run(Backend& backend) override {
    if (target_size_) job_.target_bytes = parse_size(*target_size_, "--target-size");
    flags_.complete(job_);
    const double start = monotonic_seconds();
    print_report(run_quantize(job_, backend), json_);
    if (job_.dry_run) return;
    note("wrote {} in {}, peak memory {}", job_.output, format_duration(monotonic_seconds() - start),
         format_size(peak_memory_bytes()));
  }

 private:
  QuantizeJob job_;
  ModelFlags flags_;
  std::optional<std::string> target_size_;
  bool json_ = false;
};

const RegisterCommand<QuantizeCommand> kQuantizeCommand(
    "quantize", "Make a stock MLX checkpoint from a Hugging Face model",
    "bitsmith quantize HuggingFaceTB/SmolLM2-135M-Instruct -o smol-4bit");

}  // namespace

}  // namespace bitsmith
