#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "model/config.h"

namespace bitsmith {

// What a tensor does in the forward pass.
enum class Role {
  // Matrices, [out, in].
  kEmbedding,
  kHead,
  kQuery,
  kKey,
  kValue,
  kAttentionOut,
  kDeltaQkv,
  kDeltaZ,
  kDeltaA,
  kDeltaB,
  kDeltaOut,
  kMlpGate,
  kMlpUp,
  kMlpDown,
  kRouter,
  kExpertGate,
  kExpertUp,
  kExpertDown,
  kSharedGate,
  kSharedUp,
  kSharedDown,
  kSharedSwitch,  // shared_expert_gate: one row
  // Vectors, never quantized.
  kFinalNorm,
  kMixerNorm,
  kFeedForwardNorm,
  kQueryNorm,
  kKeyNorm,
  kQueryBias,
  kKeyBias,
  kValueBias,
  kAttentionOutBias,
  kDeltaConv,  // [channels, conv_width]
  kDeltaALog,
  kDeltaDtBias,
  kDeltaNorm,
  kMlpGateBias,
  kMlpUpBias,
  kMlpDownBias,
};
inline constexpr int kRoleCount = static_cast<int>(Role::kMlpDownBias) + 1;
constexpr bool is_matrix(Role role) { return role < Role::kFinalNorm; }

enum class TensorClass { kRoutedExperts, kSharedExpert, kMlp, kDeltaNet, kAttention, kEmbeddings, kHead, kUnquantized };
// "routed_experts" and so on.
std::string_view class_name(TensorClass tensor_class);

inline constexpr int kOutsideLayers = -1;

struct TensorInfo {
  Role role = Role::kEmbedding;
  int layer = kOutsideLayers;
  TensorClass tensor_class = TensorClass::kUnquantized;
  int64_t count = 1, rows = 1, cols = 1;  // count: stacked experts; a plain vector is one row
  std::string name;                       // the MLX name; for a matrix the module's path, without ".weight"

  int64_t parameters() const { return count * rows * cols; }
};

// Every tensor of the text model: the embedding, each layer in order, the final norm, and the head unless it is tied.
std::vector<TensorInfo> tensor_table(const ModelConfig& config);

}  // namespace bitsmith
