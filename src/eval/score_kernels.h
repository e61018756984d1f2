#pragma once

#include <cstdint>

#include "base/isa.h"

namespace bitsmith {

struct LogitSummary {
  float largest;
  float exp_sum;  // Σ exp(logit − largest)
};

// The work on each logit, for one run of a row. Runs are short enough for sums in float.
struct ScoreKernels {
  // Also stores each exp(logit − largest). A logit that is NaN or infinite makes the sum NaN.
  LogitSummary (*summarize)(const float* logits, int64_t count, float* exps);
  // Σ weights · (a − b)
  float (*weighted_difference)(const float* weights, const float* a, const float* b, int64_t count);
};

BITSMITH_DECLARE_KERNELS(ScoreKernels, score_kernels)

}  // namespace bitsmith
