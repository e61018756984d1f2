#include "base/error.h"
#include "cli/command.h"
#include "cli/print_report.h"
#include "workflow/quantize_job.h"

namespace bitsmith {

namespace {

class ConvertCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {
        {"--hf-path,--model", &job_.source, "A folder or a Hugging Face name", true},
        {"--mlx-path", &job_.output, "The folder to write"},
        {"-q,--quantize", &job_.quantize, "Quantize; without it the weights keep their precision"},
        {"--q-bits", &job_.bits, "2, 3, 4 (the default), 5, 6 or 8"},
        {"--q-group-size", &job_.group_size, "32, 64 (the default) or 128"},
        {.names = "--q-mode", .target = &mode_, .help = "Only affine is supported", .choices = {"affine"}},
        {.names = "--method",
         .target = &job_.method,
         .help = "search by default; rtn gives mlx-lm's own bytes",
         .choices = {"rtn", "clip", "search"}},
        {.names = "--dtype",
         .target = &job_.dtype,
         .help = "For scales and unquantized tensors; by default the source's",
         .choices = {"bfloat16", "float16", "float32"}},
        {"-d,--dequantize", &job_.dequantize, "Turn a quantized model into an unquantized MLX one"},
        {"--json", &json_, "Print the report as JSON"},
        {.names = "--quant-predicate", .target = &predicate_, .hidden = true},
        {.names = "--upload-repo", .target = &upload_repo_, .hidden = true},
        {.names = "--trust-remote-code", .target = &trust_remote_code_, .hidden = true},
    };
  }

  void run(Backend& backend) override {
    if (predicate_)
      fail(ErrorKind::kUsage,
           "--quant-predicate is not supported; 'bitsmith quantize --target-bpw' mixes bits by measurement");
    if (upload_repo_) fail(ErrorKind::kUsage, "--upload-repo is not supported; upload the folder with 'hf upload'");
    if (trust_remote_code_)
      fail(ErrorKind::kUsage, "--trust-remote-code is not supported, since no model's code is ever run; leave it out");
    print_report(run_convert(job_, backend), json_);
  }

 private:
  ConvertJob job_;
  std::string mode_ = "affine";
  std::optional<std::string> predicate_, upload_repo_;
  bool trust_remote_code_ = false, json_ = false;
};

const RegisterCommand<ConvertCommand> kConvertCommand(
    "convert", "Make an MLX checkpoint, with mlx-lm's flags",
    "bitsmith convert --hf-path HuggingFaceTB/SmolLM2-135M-Instruct --mlx-path smol-4bit -q");

}  // namespace

}  // namespace bitsmith
