#include "job/engine_settings.h"

#include "base/error.h"
#include "hub/hub.h"
#include "model/mtp_weights.h"

namespace bitsmith {

void EngineSettings::check() const {
  if (draft && draft != "none" && draft != "lookup" && draft != "mtp") {
    fail(ErrorKind::kUsage, "--draft is '{}'; give none, lookup or mtp", *draft);
  }
  if (draft_model && draft != "mtp") {
    fail(ErrorKind::kUsage, "--draft-model takes only an MTP head, with --draft mtp; --draft lookup needs no model");
  }
  if (num_draft_tokens && !draft) fail(ErrorKind::kUsage, "--num-draft-tokens needs --draft lookup or --draft mtp");
  if (const int count = num_draft_tokens.value_or(0); count < 0 || count > kMaxDraftTokens) {
    fail(ErrorKind::kUsage, "--num-draft-tokens is {}; give 0 to {}", count, kMaxDraftTokens);
  }
  const auto require = [](const char* flag, std::optional<int> value, int only) {
    if (value && value != only)
      fail(ErrorKind::kUsage, "{} {} is not supported; give {}, or leave it out", flag, *value, only);
  };
  if (kv_bits && kv_bits != 8 && kv_bits != 16)
    fail(ErrorKind::kUsage, "--kv-bits {} is not supported; give 8 or 16", *kv_bits);
  require("--kv-group-size", kv_group_size, kKvStrip);
  require("--quantized-kv-start", quantized_kv_start, 0);
}

void EngineSettings::apply(const Model& model, const std::string& name, EngineOptions& options) const {
  check();
  options.byte_cache = kv_bits == 8;
  options.drafting = {draft == "lookup" ? Draft::kLookup
                      : draft == "mtp"  ? Draft::kMtp
                                        : Draft::kNone,
                      num_draft_tokens};
  if (options.drafting.kind != Draft::kMtp) return;
  fs::path folder;
  if (draft_model) {
    folder = resolve_model(*draft_model);
  } else if (model.config().mtp && !holds_mtp_head(model.files)) {
    folder = fs::is_directory(name) ? mtp_folder_of(name) : resolve_model(name + "-mtp");
  }
  options.drafting.head = std::make_shared<const MtpWeights>(model.files, folder);
}

}  // namespace bitsmith
