#pragma once

#include <span>

#include "backend/backend.h"
#include "model/model_files.h"

namespace bitsmith {

// MLX keeps a float16 model's activations in float16, and here they are always float32. So an overflow has to be looked
// for.
inline constexpr float kFloat16Max = 65'504;
// The largest values come with the first tokens of a text, so few are enough.
inline constexpr int64_t kPeakSearchTokens = 64;

struct PeakActivation {
  float size = 0;
  int layer = 0;
};

// The largest finite value that enters or leaves a matrix, or stands in the residual stream, over the first
// kPeakSearchTokens of each sequence. One branch's weights are resident at a time.
PeakActivation find_peak_activation(const TensorSource& model, std::span<const std::vector<Token>> sequences,
                                    Backend& backend);

// The most memory that it takes for two sequences.
int64_t peak_search_memory(const ModelFiles& model, int threads);

}  // namespace bitsmith
