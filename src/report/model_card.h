#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/json.h"

namespace bitsmith {

struct CardScore {
  std::string name;
  std::string repo = {};  // on the hub, for a link
  int64_t bytes = 0;
  int64_t running_memory = 0;  // known for this build and its other sizes
  double kl = 0, top1_agreement = 0;
};

struct CardEvaluation {
  std::vector<CardScore> scores = {};   // this model's first
  std::optional<size_t> baseline = {};  // the place of uniform rounding in at least this model's size
  std::string text = {};                // what was scored: "4,080 tokens of held-out.txt"
  double calibrated_share = 0;          // of that text that calibration read too; negative if that is not known
  bool teacher_is_quantized = false;
  std::string tables = {};  // in Markdown
};

// The text of README.md. All but the evaluation comes from `provenance`, a build's bitsmith.json, so equal builds get
// equal cards. The README in `source_folder` gives the licence, the tags and the gating.
std::string render_model_card(const Json& provenance, const fs::path& source_folder,
                              const std::optional<CardEvaluation>& evaluation = {});

// The card with this evaluation in place of any earlier one. The rest of it stays as it is.
std::string with_evaluation(std::string card, const CardEvaluation& evaluation);

}  // namespace bitsmith
