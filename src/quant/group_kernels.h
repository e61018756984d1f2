#pragma once

#include <cstdint>

#include "base/isa.h"
#include "format/dtype.h"

// The inner loops of every quantizer. They work on one group of kTileRows rows, one row to a vector lane.
namespace bitsmith {

inline constexpr int kTileRows = 16;
inline constexpr int kMaxGroup = 128;

struct GroupTile {
  alignas(64) float weights[kMaxGroup][kTileRows];  // in
  alignas(64) float codes[kMaxGroup][kTileRows];    // out, like all that follow
  alignas(64) float scales[kTileRows];              // exact in the scale type, as the biases are
  alignas(64) float biases[kTileRows];
  alignas(64) float error[kTileRows];   // Σ (w − ŵ)²
  alignas(64) float energy[kTileRows];  // Σ w²
};

// With e = w − ŵ, the searches minimize Σⱼ importance[j] · (e[j] + Σₖ coupling[j][k] · e[k])², over k > j.
struct GroupProblem {
  int size = 0, bits = 0;
  DType scale_type = DType::kBf16;
  const float* importance = nullptr;  // [size]; null for all ones
  const float* coupling = nullptr;    // [size, size]; null for none. It needs `importance`.
  // With it come the same numbers as bytes, for processors that multiply those four at a time:
  // coupling[j][k] = coupling_steps[j] · coupling_bytes[j][k], which is 0 for k ≤ j.
  const int8_t* coupling_bytes = nullptr;
  const float* coupling_steps = nullptr;
};

struct GroupKernels {
  using Kernel = void (*)(const GroupProblem&, GroupTile&);
  Kernel round, clip, search;
};

BITSMITH_DECLARE_VNNI_KERNELS(GroupKernels, group_kernels)

}  // namespace bitsmith
