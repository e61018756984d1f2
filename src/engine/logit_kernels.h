#pragma once

#include <cstdint>

#include "base/isa.h"
#include "base/types.h"

namespace bitsmith {

// The sampler's passes over a whole row of logits.
struct LogitKernels {
  // The first of the largest values, or −1 if none is above −∞. NaN is passed over.
  int64_t (*argmax)(const float* x, int64_t count);
  // Σ exp((x − shift) · scale), for x ≤ shift.
  float (*exp_sum)(const float* x, int64_t count, float shift, float scale);
  // Writes the index of each value that is at least `floor`, and returns how many.
  int64_t (*collect)(const float* x, int64_t count, float floor, Token* indices);
};

BITSMITH_DECLARE_KERNELS(LogitKernels, logit_kernels)

}  // namespace bitsmith
