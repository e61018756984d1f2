#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/system.h"
#include "base/units.h"
#include "cli/model_flags.h"
#include "workflow/build_job.h"

namespace bitsmith {

namespace {

class BuildCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    return flags_.arguments(
        job_.model,
        {
            {.names = "--target-size",
             .target = &job_.target_sizes,
             .help = "The most bytes of each build, such as 20GB; {} in --output and --repo stands for each",
             .value_name = "SIZE"},
            {.names = "--target-bpw",
             .target = &job_.target_bits_per_weight,
             .help = "The same, in bits per weight",
             .value_name = "X"},
            {.names = "--calibration",
             .target = &job_.model.calibration,
             .help = "Text or chats to fit on, .txt or .jsonl; by default a quick 4-bit build writes them",
             .value_name = "FILE"},
            {.names = "--text",
             .target = &job_.text,
             .help = "Other text, for the proof; by default it is written too",
             .value_name = "FILE"},
            {.names = "--writer",
             .target = &job_.writer,
             .help = "Another model to write the text",
             .value_name = "MODEL"},
            {"--max-tokens", &job_.max_tokens, "Tokens to take from each --text file; by default 2048 to 8192 in all"},
            {"--context", &job_.context, "Tokens in a window of the proof; 512 by default"},
            {.names = "--compare",
             .target = &job_.compare,
             .help = "Other builds to score beside it: folders, hub names or .gguf files",
             .value_name = "MODEL"},
            {"--json", &json_, "Print the result as JSON"},
        });
  }

  void run(Backend& backend) override {
    flags_.complete(job_.model);
    const double start = monotonic_seconds();
    const BuildResult result = run_build(job_, backend);
    if (!job_.model.dry_run) {
      note("built in {}, peak memory {}", format_duration(monotonic_seconds() - start),
           format_size(peak_memory_bytes()));
    }
    print_result(json_ ? dump_json(build_json(result), 2) + "\n" : build_text(result));
  }

 private:
  BuildJob job_;
  ModelFlags flags_;
  bool json_ = false;
};

const RegisterCommand<BuildCommand> kBuildCommand(
    "build", "Make the best build for a size, measure it against the source, and write its card",
    "bitsmith build HuggingFaceTB/SmolLM2-135M-Instruct -o 'smol-{}' --target-bpw 4.5 6");

}  // namespace

}  // namespace bitsmith
