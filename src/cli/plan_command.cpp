#include <nlohmann/json.hpp>

#include "base/units.h"
#include "cli/model_flags.h"
#include "cli/print_report.h"
#include "workflow/plan_job.h"

namespace bitsmith {

namespace {

class PlanCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    PlanSettings& settings = job_.settings;
    return {
        {"SOURCE", &job_.source, "The unquantized model: a folder or a hub name", true},
        {.names = "-o,--output",
         .target = &job_.output,
         .help = "The recipe to write, for 'quantize --recipe'",
         .value_name = "FILE"},
        {.names = "--target-size",
         .target = &size_,
         .help = "The most bytes of tensor data, such as 20GB",
         .value_name = "SIZE"},
        {"--target-bpw", &settings.target.bits_per_weight, "The same in bits per weight, scales included"},
        {.names = "--max-decode-size",
         .target = &decode_size_,
         .help = "The most weight bytes that one token may read",
         .value_name = "SIZE"},
        {.names = "--calibration",
         .target = &calibration_,
         .help = "Text to measure on, .txt or .jsonl; by default the model writes its own",
         .value_name = "FILE"},
        {.names = "--method",
         .target = &method_,
         .help = "The method that will quantize the model",
         .choices = {"rtn", "clip", "search", "calibrated"}},
        {"--calibration-tokens", &calibration_tokens_, "Tokens that the calibrated method fits on"},
        {.names = "--set",
         .target = &overrides_,
         .help = "Fix the bits of the modules that match",
         .value_name = "PATTERN=BITS[/GROUP]",
         .one_value_each = true},
        adapter_argument(job_.adapter),
        {"--probes", &settings.max_probes, "The most probes; by default, five bands of layers for each role"},
        {"--probe-tokens", &settings.tokens, "Tokens that each probe runs on"},
        {.names = "--chart",
         .target = &job_.chart,
         .help = "Write an SVG of sensitivity by layer and class",
         .value_name = "FILE"},
        {.names = "--max-memory", .target = &max_memory_, .help = "Stay within this much memory", .value_name = "SIZE"},
        {"--overwrite", &job_.overwrite, "Replace the recipe and the chart if they exist"},
        {"--no-cache", &no_cache_, "Neither use nor save measurements"},
        {"--dry-run", &dry_run_, "Read no weights, and print each phase's time, memory and disk"},
        {"--json", &json_, "Print the result as JSON"},
    };
  }

  void run(Backend& backend) override {
    PlanSettings& settings = job_.settings;
    if (size_) settings.target.bytes = parse_size(*size_, "--target-size");
    if (decode_size_) settings.target.max_decode_bytes = parse_size(*decode_size_, "--max-decode-size");
    settings.method = parse_method(method_).value();
    settings.calibration = {{calibration_.begin(), calibration_.end()}, calibration_tokens_.value_or(0)};
    if (max_memory_) settings.calibration.max_memory = parse_size(*max_memory_, "--max-memory");
    for (const std::string& text : overrides_) settings.overrides.push_back(parse_override(text));
    job_.use_cache = !no_cache_;
    if (dry_run_) return print_needs(estimate_plan_job(job_, backend), json_);
    const Plan plan = run_plan(job_, backend);
    print_result(json_ ? dump_json(plan_json(plan), 2) + "\n" : plan_text(plan));
  }

 private:
  PlanJob job_;
  std::optional<std::string> size_, decode_size_, max_memory_;
  std::optional<int64_t> calibration_tokens_;
  std::vector<std::string> calibration_, overrides_;
  std::string method_ = "search";
  bool no_cache_ = false, dry_run_ = false, json_ = false;
};

const RegisterCommand<PlanCommand> kPlanCommand(
    "plan", "Measure what each tensor costs, and choose the bits for a size",
    "bitsmith plan Qwen/Qwen3.6-35B-A3B-FP8 --target-size 20GB --calibration text.txt -o recipe.json");

}  // namespace

}  // namespace bitsmith
