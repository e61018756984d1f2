#pragma once

#include <string>

#include "base/file.h"

namespace bitsmith {

inline constexpr int64_t kMaxCardBytes = 16'000'000;

// The YAML that starts a model card, with its two fences. It keeps the tags, licence, languages, data sets and gating
// of the card in `source_folder`, and those of a merged adapter's. `base_model` is a hub name or empty; `relation` is
// how the hub lists the model there.
std::string card_front_matter(const fs::path& source_folder, const std::string& base_model, std::string_view relation,
                              bool has_tower);

}  // namespace bitsmith
