#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "base/json.h"

namespace bitsmith {

struct CardScore {
  std::string name;
  int64_t bytes = 0;
  double kl = 0, top1_agreement = 0;
};

// What `build` measured.
struct CardEvaluation {
  CardScore model, plain;         // the latter is mlx-lm's build of the nearest size
  std::vector<CardScore> others;  // other sizes, and other tools' builds
  std::string text;               // what was scored: "4,080 tokens of held-out.txt"
  std::string tables;             // in Markdown
};

// The text of README.md. All but the evaluation comes from `provenance`, a build's bitsmith.json, so equal builds get
// equal cards. The README in `source_folder` gives the licence, the tags and the gating.
std::string render_model_card(const Json& provenance, const fs::path& source_folder,
                              const std::optional<CardEvaluation>& evaluation = {});

// Puts `markdown` into the folder's README.md in place of any earlier evaluation, and keeps the rest of the file.
void write_card_evaluation(const fs::path& folder, std::string_view markdown);

}  // namespace bitsmith
