#include "corpus/writing_budget.h"

#include <algorithm>

#include "model/memory_model.h"

namespace bitsmith {

WritingBudget budget_float_writing(const ModelFiles& files, int64_t reply_tokens, int64_t max_memory) {
  constexpr int64_t kPromptTokens = 256, kLogitCopies = 4;
  const MemoryModel model(files);
  const int64_t reply = model.state(kPromptTokens + reply_tokens) + model.scratch(kPromptTokens, 0) +
                        kLogitCopies * kFloatBytes * files.config().vocab;
  constexpr int64_t kMostReplies = 16;
  const int64_t whole = model.program + files.bytes() + kMostReplies * reply;
  const int64_t fixed = model.program + model.outer + model.layer;
  const bool streamed = std::max(model.opening, whole) > max_memory;
  const int64_t replies = streamed ? std::clamp<int64_t>((max_memory - fixed) / reply, 1, kMostReplies) : kMostReplies;
  return {
      static_cast<int>(replies),
      streamed,
      {std::max(model.opening, fixed + reply), std::max(model.opening, streamed ? fixed + replies * reply : whole)}};
}

WritingBudget budget_int8_writing(const ModelFiles& files, int64_t bytes, int64_t reply_tokens, int64_t total_tokens,
                                  int64_t max_memory, int threads) {
  // Past this many, the weights are no longer what the time goes to.
  constexpr int64_t kMostReplies = 128, kPromptTokens = 256;
  const MemoryModel model(files);
  // Keys and values take 16 bits here, and any state that does not grow stays float.
  const int64_t state = (model.state(kPromptTokens + reply_tokens) + model.state(1)) / 2;
  const int64_t reply = state + kFloatBytes * files.config().vocab;
  // The text may be for another model, whose tokenizer is read meanwhile.
  const int64_t fixed = model.program + model.opening + bytes + model.scratch(kWriterPromptRows, threads);
  const int64_t replies = std::clamp<int64_t>((max_memory - fixed) / reply, 1,
                                              std::min(kMostReplies, ceil_div(total_tokens, reply_tokens)));
  return {static_cast<int>(replies), false, {fixed + reply, fixed + replies * reply}};
}

}  // namespace bitsmith
