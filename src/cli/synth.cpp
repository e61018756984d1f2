#include "synth/synth.h"

#include "base/log.h"
#include "cli/command.h"

namespace bitsmith {

namespace {

class SynthCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {
        {"CONFIG", &config_, "A model's config.json", true},
        {"-o,--output", &output_, "The folder to write", true},
        {.names = "--format",
         .target = &format_,
         .help = "How to store the weights",
         .choices = {"bf16", "fp8", "mlx"}},
        {"--layers", &options_.layers, "Layers, in place of the config's"},
        {"--seed", &seed_, "Seed of the weights; 0 by default"},
        {"--overwrite", &options_.overwrite, "Replace a model in the output folder"},
    };
  }

  void run(Backend& backend) override {
    options_.format = format_ == "mlx" ? SynthFormat::kMlx : format_ == "fp8" ? SynthFormat::kFp8 : SynthFormat::kBf16;
    options_.seed = seed_.value_or(0);
    synthesize_from_file(config_, output_, options_, backend.pool());
    note("wrote {}", output_);
  }

 private:
  std::string config_, output_, format_ = "bf16";
  std::optional<uint64_t> seed_;
  SynthOptions options_;
};

const RegisterCommand<SynthCommand> kSynthCommand("synth", "Write a model with seeded random weights, for benchmarks",
                                                  "bitsmith synth bench/flagship.json -o fake --format mlx --layers 8");

}  // namespace

}  // namespace bitsmith
