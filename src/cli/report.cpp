#include "report/report.h"

#include <nlohmann/json.hpp>

#include "cli/command.h"
#include "hub/hub.h"

namespace bitsmith {

namespace {

class ReportCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {
        {"MODEL", &model_, "A folder or a Hugging Face name", true},
        {"--source", &source_, "The model that it was made from, to measure each class's error"},
        {"--revision", &hub_.revision, "The model's branch, tag or commit, if it is a Hugging Face name"},
        {"--json", &json_, "Print the report as JSON"},
    };
  }

  void run(Backend& backend) override {
    const ModelFiles model(resolve_model(model_, hub_));
    const auto source = source_.empty() ? nullptr : std::make_unique<ModelFiles>(resolve_model(source_));
    const Report report = report_model(model, source.get(), backend);
    print_result(json_ ? dump_json(report_json(report), 2) + "\n" : format_report(report));
  }

 private:
  std::string model_, source_;
  HubOptions hub_;
  bool json_ = false;
};

const RegisterCommand<ReportCommand> kReportCommand(
    "report", "Show a model's bits, size and error by class, and check it against MLX loaders' rules",
    "bitsmith report smol-4bit --source HuggingFaceTB/SmolLM2-135M-Instruct");

}  // namespace

}  // namespace bitsmith
