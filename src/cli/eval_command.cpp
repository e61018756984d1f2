#include <nlohmann/json.hpp>

#include "base/units.h"
#include "cli/model_flags.h"
#include "workflow/eval_job.h"

namespace bitsmith {

namespace {

class EvalCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    EvalSettings& settings = job_.settings;
    return {
        {"MODEL", &job_.models, "The models to judge: folders, hub names or .gguf files", true},
        {.names = "--teacher",
         .target = &job_.teacher,
         .help = "The unquantized model to compare with",
         .required = true,
         .value_name = "SOURCE"},
        adapter_argument(job_.adapter),
        {.names = "--text",
         .target = &settings.text_files,
         .help = "Text to score, .txt or .jsonl; by default the teacher writes its own",
         .value_name = "FILE"},
        {"--context", &settings.context, "Tokens in a window; its second half is scored"},
        {"--max-tokens", &settings.max_tokens,
         "Tokens to take from each file; by default all, or 8192 of the teacher's own"},
        {.names = "--tasks",
         .target = &settings.task_files,
         .help = "Multiple-choice files, such as ARC, HellaSwag, MMLU, PIQA or Winogrande",
         .value_name = "FILE"},
        {"--max-items", &settings.max_items, "Items to take from each task file, spread over it"},
        {.names = "--activations",
         .target = &activations_,
         .help = "The models' activations; int8 is what generate uses, and bf16 is faster than float with AMX or on "
                 "Zen 4 and later",
         .choices = {"float", "int8", "bf16"}},
        {.names = "--chart", .target = &job_.chart, .help = "Write an SVG of KL against size", .value_name = "FILE"},
        {"--overwrite", &job_.overwrite, "Replace the chart if it exists"},
        {"--update-card", &job_.update_card, "Write the figures into the README.md of each bitsmith build"},
        {"--no-cache", &no_cache_, "Neither use nor save the models' passes"},
        {.names = "--max-memory", .target = &max_memory_, .help = "Stay within this much memory", .value_name = "SIZE"},
        {"--dry-run", &job_.dry_run, "Read no weights, and print each phase's time, memory and disk"},
        {"--json", &json_, "Print the result as JSON"},
    };
  }

  void run(Backend& backend) override {
    for (const Activations choice : {Activations::kInt8, Activations::kBf16}) {
      if (activations_ == activations_name(choice)) job_.settings.activations = choice;
    }
    job_.use_cache = !no_cache_;
    if (max_memory_) job_.max_memory = parse_size(*max_memory_, "--max-memory");
    const EvalResult result = run_eval(job_, backend);
    print_result(json_ ? dump_json(eval_result_json(result), 2) + "\n" : eval_result_text(result));
  }

 private:
  EvalJob job_;
  std::string activations_ = "float";
  std::optional<std::string> max_memory_;
  bool no_cache_ = false, json_ = false;
};

const RegisterCommand<EvalCommand> kEvalCommand(
    "eval", "Measure how far models are from their teacher",
    "bitsmith eval out --teacher Qwen/Qwen3.6-35B-A3B-FP8 --text held-out.txt --max-tokens 8192");

}  // namespace

}  // namespace bitsmith
