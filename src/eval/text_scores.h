#pragma once

#include <span>
#include <vector>

#include "eval/head_scores.h"
#include "eval/statistics.h"

namespace bitsmith {

// One model on windows of text. Tokens in a window are correlated, so errors are taken over the windows' means.
struct TextScores {
  Estimate kl;
  double kl_median = 0, kl_p99 = 0, kl_max = 0;
  Estimate top1_agreement;
  Estimate perplexity;
  std::vector<double> window_kl;
};

// Both hold whole windows of `window_rows` scored tokens.
TextScores score_text(std::span<const TokenScore> teacher, std::span<const TokenScore> model, int64_t window_rows);

inline constexpr double kSignificanceLevel = 0.05;

struct PairedDifference {
  Estimate kl;  // the model's minus the baseline's
  double p_value = 1;
  bool significant() const { return p_value < kSignificanceLevel; }
};

// Window by window, which cancels how hard each window is.
PairedDifference paired_difference(const TextScores& baseline, const TextScores& model);

}  // namespace bitsmith
