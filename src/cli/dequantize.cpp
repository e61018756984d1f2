#include "base/log.h"
#include "cli/command.h"
#include "workflow/quantize_job.h"

namespace bitsmith {

namespace {

class DequantizeCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {
        {"MODEL", &model_, "A folder or a Hugging Face name: FP8 or MLX", true},
        {"-o,--output", &output_, "The folder to write", true},
        {"--overwrite", &overwrite_, "Replace a model in the output folder"},
    };
  }

  void run(Backend& backend) override {
    run_dequantize(model_, output_, overwrite_, backend);
    note("wrote {}", output_);
  }

 private:
  std::string model_, output_;
  bool overwrite_ = false;
};

const RegisterCommand<DequantizeCommand> kDequantizeCommand(
    "dequantize", "Turn an FP8 or MLX model into a BF16 Hugging Face checkpoint",
    "bitsmith dequantize smol-4bit -o smol-bf16");

}  // namespace

}  // namespace bitsmith
