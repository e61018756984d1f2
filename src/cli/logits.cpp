#include "checkpoint/output_checks.h"
#include "cli/generation_flags.h"
#include "engine/logits_file.h"
#include "hub/hub.h"

namespace bitsmith {

namespace {

class LogitsCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {model_argument(model_),
            {.names = "--ids", .target = &ids_, .help = "A JSON array of token ids", .required = true},
            {.names = "-o,--output", .target = &output_, .help = "The safetensors file to write", .required = true},
            {"--overwrite", &overwrite_, "Replace an output file that holds something other than logits"},
            activations_argument(activations_),
            {"--mtp", &mtp_, "Write the MTP head's logits: row i guesses token i + 2"},
            {"--decode-from", &decode_from_, "From this position on, feed one token at a time as generation does"}};
  }

  void run(Backend& backend) override {
    check_flag_range("--decode-from", decode_from_.value_or(0), 0);
    const fs::path folder = resolve_model(model_);
    const fs::path output = check_output_file(output_, "--output", Inputs().add_model(folder).add_file(ids_),
                                              overwrite_ || holds_only_logits(output_));
    const ModelWatch watch(folder);
    const Model model(folder);
    const std::vector<Token> tokens = read_token_ids(ids_, model.config());
    if (mtp_) {
      EngineOptions options;
      EngineSettings{.draft = "mtp"}.apply(model, model_, options);
      return write_mtp_logits(model, *options.drafting.head, backend, parse_activations(activations_), tokens, watch,
                              output);
    }
    write_logits(model, backend, parse_activations(activations_), tokens, decode_from_.value_or(INT64_MAX), watch,
                 output);
  }

 private:
  std::string model_, ids_, output_, activations_ = "float";
  std::optional<int64_t> decode_from_;
  bool overwrite_ = false, mtp_ = false;
};

const RegisterCommand<LogitsCommand> kLogitsCommand("logits", "Write a model's logits for given token ids",
                                                    "bitsmith logits --model out --ids ids.json -o logits.safetensors");

}  // namespace

}  // namespace bitsmith
