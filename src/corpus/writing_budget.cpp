#include "corpus/writing_budget.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "base/error.h"
#include "base/units.h"

namespace bitsmith {

namespace {

// The program, the tokenizer and the allocator's slack.
constexpr int64_t kBaseBytes = 96'000'000;
constexpr int64_t kPromptTokens = 256;

int64_t bytes_of_one_reply(const ModelConfig& config, int64_t reply_tokens) {
  const int64_t cache = 2 * (kPromptTokens + reply_tokens) * config.kv_heads * config.head_dim;
  const int64_t recurrent =
      int64_t{config.delta_value_heads} * config.delta_value_dim * (config.delta_key_dim + 3 * config.conv_width);
  // Its logits, and the working rows of its prompt.
  int64_t floats = 4 * int64_t{config.vocab} + 16 * kPromptTokens * config.hidden;
  for (const LayerKind& layer : config.layers) floats += layer.delta_net ? recurrent : cache;
  return floats * int64_t{sizeof(float)};
}

int64_t streamed_weight_bytes(const ModelFiles& model) {
  std::map<int, int64_t> by_layer;
  for (const TensorInfo& tensor : model.tensors()) {
    if (is_matrix(tensor.role)) by_layer[tensor.layer] += tensor.count * model.matrices(tensor).front().bytes();
  }
  const int64_t ends = std::exchange(by_layer[kOutsideLayers], 0);
  return ends + std::ranges::max(by_layer | std::views::values);
}

}  // namespace

WritingBudget plan_writing(const ModelFiles& model, int64_t reply_tokens, int64_t max_memory) {
  const WritingBudget unlimited;
  const int64_t reply = bytes_of_one_reply(model.config(), reply_tokens);
  if (max_memory == 0 || kBaseBytes + model.bytes() + unlimited.replies * reply <= max_memory) return unlimited;
  const int64_t fixed = kBaseBytes + streamed_weight_bytes(model);
  if (max_memory < fixed + reply) {
    fail(ErrorKind::kUsage, "--max-memory: writing text with {} needs {}, not {}; allow more, or give --calibration",
         model.folder().string(), format_size(fixed + reply), format_size(max_memory));
  }
  return {static_cast<int>(std::min<int64_t>((max_memory - fixed) / reply, unlimited.replies)), true};
}

}  // namespace bitsmith
