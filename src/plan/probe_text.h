#pragma once

#include <span>
#include <vector>

#include "model/layer_sweep.h"

namespace bitsmith {

// The longest sequence that a probe scores. Many short texts say more about a model than a few long ones.
inline constexpr int64_t kProbeWindow = 128;

struct ProbeText {
  std::vector<Sequence> scored;       // each of two tokens or more
  std::vector<Sequence> fitted = {};  // to see what calibration gains
};

// Takes `tokens` to score, from the starts of sequences that are spread over the text. The others are left to fit on.
ProbeText split_probe_text(std::span<const Sequence> text, int64_t tokens, bool keep_some_to_fit, int64_t most_fitted);

}  // namespace bitsmith
