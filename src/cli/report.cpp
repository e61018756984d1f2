#include "cli/command.h"
#include "cli/print_report.h"
#include "workflow/quantize_job.h"

namespace bitsmith {

namespace {

class ReportCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {
        {"MODEL", &model_, "A folder or a Hugging Face name", true},
        {"--source", &source_, "The model that it was made from, to measure each class's error"},
        {"--json", &json_, "Print the report as JSON"},
    };
  }

  void run(Backend& backend) override { print_report(run_report(model_, source_, backend), json_); }

 private:
  std::string model_, source_;
  bool json_ = false;
};

const RegisterCommand<ReportCommand> kReportCommand(
    "report", "Show a model's bits, size and error by class, and check it against MLX loaders' rules",
    "bitsmith report smol-4bit --source HuggingFaceTB/SmolLM2-135M-Instruct");

}  // namespace

}  // namespace bitsmith
