#pragma once

#include <optional>
#include <string>

#include "engine/engine.h"

namespace bitsmith {

// The flags for drafts and for the cache's bits, which Python takes under the same names.
struct EngineSettings {
  std::optional<std::string> draft;        // none, lookup or mtp
  std::optional<std::string> draft_model;  // the MTP head, if it is not in the model or beside it
  std::optional<int> num_draft_tokens;
  std::optional<int> kv_bits, kv_group_size, quantized_kv_start;

  // Before anything is loaded.
  void check() const;
  // `name` is the folder or hub name that `model` came from.
  void apply(const Model& model, const std::string& name, EngineOptions& options) const;
};

}  // namespace bitsmith
