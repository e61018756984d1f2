#include "corpus/writing_budget.h"

#include <algorithm>

#include "model/memory_model.h"

namespace bitsmith {

WritingBudget budget_writing(const ModelFiles& files, int64_t reply_tokens, int64_t max_memory,
                             std::string_view way_out) {
  constexpr int64_t kPromptTokens = 256, kLogitCopies = 4;
  const MemoryModel model(files);
  const int64_t reply = model.state(kPromptTokens + reply_tokens) + model.scratch(kPromptTokens, 0) +
                        kLogitCopies * kFloatBytes * files.config().vocab;
  WritingBudget budget;
  budget.memory_bytes = std::max(model.opening, model.program + files.bytes() + budget.replies * reply);
  if (max_memory == 0 || budget.memory_bytes <= max_memory) return budget;
  const int64_t fixed = model.program + model.outer + model.layer;
  require_memory(std::max(model.opening, fixed + reply), max_memory, "writing text", way_out);
  const auto replies = static_cast<int>(std::min<int64_t>((max_memory - fixed) / reply, budget.replies));
  return {replies, true, std::max(model.opening, fixed + replies * reply)};
}

WritingBudget budget_writer(const ModelFiles& files, int64_t bytes, int64_t reply_tokens, int64_t total_tokens,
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
  return {static_cast<int>(replies), false, fixed + replies * reply};
}

}  // namespace bitsmith
