#pragma once

#include "model/memory_model.h"

namespace bitsmith {

// How a model keeps within its memory while it writes text.
struct WritingBudget {
  int replies = 16;       // under way at once
  bool streamed = false;  // one layer at a time
  Footprint footprint = {};
};

// With float activations. The model is streamed if it does not fit.
WritingBudget budget_float_writing(const ModelFiles& model, int64_t reply_tokens, int64_t max_memory);

// The prompt rows in one step, with int8 activations.
inline constexpr int64_t kWriterPromptRows = 512;

// For a model of these shapes whose weights take `bytes` and are all held: as many replies as fit.
WritingBudget budget_int8_writing(const ModelFiles& model, int64_t bytes, int64_t reply_tokens, int64_t total_tokens,
                                  int64_t max_memory, int threads);

}  // namespace bitsmith
