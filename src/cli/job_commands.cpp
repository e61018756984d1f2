#include <fmt/ranges.h>
#include <unistd.h>

#include <csignal>
#include <deque>
#include <nlohmann/json.hpp>

#include "backend/mlx/launched_team.h"
#include "base/log.h"
#include "base/system.h"
#include "base/units.h"
#include "cli/command.h"
#include "job/driver.h"

namespace bitsmith {

namespace {

// mlx.launch ends the other ranks in this way as soon as one fails.
void report_stopped_rank(int) {
  constexpr std::string_view kMessage =
      "error: another rank or mlx.launch has stopped; run the same command to resume, on any number of machines\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  _exit(1);
}

template <Commands kCommand>
class JobCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    std::vector<Argument> all;
    for (const Option* option : options_.all()) {
      const OptionTraits& traits = option->traits;
      Typed& typed = typed_.emplace_back();
      Argument argument{std::string(option->names), &typed.word, std::string(option->help), traits.required};
      if (option->kind == Option::Kind::kSwitch) argument.target = &typed.on;
      if (option->kind == Option::Kind::kList) argument.target = &typed.words;
      if (!traits.preset.empty()) argument.help += fmt::format(" (default: {})", traits.preset);
      argument.value_name = !traits.choices.empty()                ? fmt::format("{}", fmt::join(traits.choices, "|"))
                            : option->kind == Option::Kind::kCount ? "N"
                                                                   : traits.value;
      argument.one_value_each = traits.one_value_each;
      argument.hidden = !traits.refusal.empty();
      all.push_back(std::move(argument));
    }
    return all;
  }

  void run(Backend& backend) override {
    for (size_t i = 0; i < typed_.size(); ++i) {
      auto& [on, word, words] = typed_[i];
      if (on || word) words = {word.value_or("true")};
      if (!words.empty()) options_.all()[i]->set(words);
    }
    const double start = monotonic_seconds();
    backend.join(launched_team());
    if (backend.team().size() > 1 && backend.team().leads()) std::signal(SIGTERM, report_stopped_rank);
    const Json result = run_job(options_, backend);
    if (!backend.team().leads()) return;
    if (options_.is(Options::kWriting) && !options_.dry_run) {
      note("{} in {}, peak memory {}", options_.is(cmd::kBuild) ? "built" : "wrote " + *options_.output,
           format_duration(monotonic_seconds() - start), format_size(peak_memory_bytes()));
    }
    print_result(options_.json ? dump_json(result["json"], 2) + "\n" : result["text"].get<std::string>());
  }

 private:
  struct Typed {
    bool on = false;
    std::optional<std::string> word;
    Words words;
  };

  Options options_{kCommand};
  std::deque<Typed> typed_;  // for each option
};

const RegisterCommand<JobCommand<cmd::kBuild>> kBuildCommand(
    "build", "Make the best build for a size, measure it against the source, and write its card",
    "bitsmith build HuggingFaceTB/SmolLM2-135M-Instruct -o 'smol-{}' --target-bpw 4.5 6");
const RegisterCommand<JobCommand<cmd::kQuantize>> kQuantizeCommand(
    "quantize", "Make a stock MLX checkpoint from a Hugging Face model",
    "bitsmith quantize HuggingFaceTB/SmolLM2-135M-Instruct -o smol-4bit");
const RegisterCommand<JobCommand<cmd::kConvert>> kConvertCommand(
    "convert", "Make an MLX checkpoint, with mlx-lm's flags",
    "bitsmith convert --hf-path HuggingFaceTB/SmolLM2-135M-Instruct --mlx-path smol-4bit -q");
const RegisterCommand<JobCommand<cmd::kPlan>> kPlanCommand(
    "plan", "Measure what each tensor costs, and choose the bits for a size",
    "bitsmith plan Qwen/Qwen3.6-35B-A3B-FP8 --target-size 20GB --calibration text.txt -o recipe.json");
const RegisterCommand<JobCommand<cmd::kEval>> kEvalCommand(
    "eval", "Measure how far models are from their teacher",
    "bitsmith eval out --teacher Qwen/Qwen3.6-35B-A3B-FP8 --text held-out.txt --max-tokens 8192");

}  // namespace

}  // namespace bitsmith
