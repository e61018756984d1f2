#include "checkpoint/dequantize.h"

#include "base/log.h"
#include "checkpoint/work_folder.h"
#include "cli/command.h"
#include "hub/hub.h"

namespace bitsmith {

namespace {

class DequantizeCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {
        {"MODEL", &model_, "A folder or a Hugging Face name: FP8 or MLX", true},
        {"-o,--output", &output_, "The folder to write", true},
        {"--revision", &hub_.revision, "The model's branch, tag or commit, if it is a Hugging Face name"},
        {"--overwrite", &overwrite_, "Replace a model in the output folder"},
    };
  }

  void run(Backend& backend) override {
    // Before any download. A folder's own checks follow at once, and also tidy up after a killed run.
    if (!fs::is_directory(model_)) OutputFolders{{output_}, overwrite_}.check({});
    dequantize_model(ModelFiles(resolve_model(model_, hub_)), output_, overwrite_, backend);
    note("wrote {}", output_);
  }

 private:
  std::string model_, output_;
  HubOptions hub_;
  bool overwrite_ = false;
};

const RegisterCommand<DequantizeCommand> kDequantizeCommand(
    "dequantize", "Turn an FP8 or MLX model into a BF16 Hugging Face checkpoint",
    "bitsmith dequantize smol-4bit -o smol-bf16");

}  // namespace

}  // namespace bitsmith
