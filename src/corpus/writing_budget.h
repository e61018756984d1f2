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
WritingBudget budget_writing(const ModelFiles& model, int64_t reply_tokens, int64_t max_memory,
                             std::string_view way_out = "give --calibration");

// The prompt rows that a TextWriter runs in one step.
inline constexpr int64_t kWriterPromptRows = 512;

// For a TextWriter of these shapes whose weights take `bytes`: as many replies as fit. If not even one does,
// memory_bytes is what that one needs, and is over max_memory.
WritingBudget budget_writer(const ModelFiles& model, int64_t bytes, int64_t reply_tokens, int64_t total_tokens,
                            int64_t max_memory, int threads);

}  // namespace bitsmith
