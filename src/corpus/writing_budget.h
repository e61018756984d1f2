#pragma once

#include "model/model_files.h"

namespace bitsmith {

// How a model keeps within its memory while it writes text.
struct WritingBudget {
  int replies = 16;  // under way at once
  bool streamed = false;
  int64_t memory_bytes = 0;
};

// A max_memory of 0 is no limit. It is an error if it is too little for one reply.
WritingBudget budget_writing(const ModelFiles& model, int64_t reply_tokens, int64_t max_memory);

}  // namespace bitsmith
