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
constexpr bool is_expert_stack(Role role) { return role >= Role::kExpertGate && role <= Role::kExpertDown; }
// The norms that a source with ModelConfig::shifted_norms stores as gain − 1.
constexpr bool is_shifted_norm(Role role) { return role >= Role::kFinalNorm && role <= Role::kKeyNorm; }

enum class TensorClass { kRoutedExperts, kSharedExpert, kMlp, kDeltaNet, kAttention, kEmbeddings, kHead, kUnquantized };
inline constexpr int kTensorClassCount = static_cast<int>(TensorClass::kUnquantized) + 1;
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

// What comes before "layers.0" and before "lm_head" in a checkpoint's names.
struct NamePrefixes {
  std::string body, head;
};
NamePrefixes mlx_prefixes(const ModelConfig& config);
NamePrefixes hugging_face_prefixes(const ModelConfig& config);
// The tensor's name under other prefixes.
std::string prefixed_name(const TensorInfo& tensor, const NamePrefixes& prefixes);
// From a stack's path, "….switch_mlp.up_proj", one expert's path in a source: "….experts.7.up_proj".
std::string expert_path(std::string_view stack_path, int64_t expert);
// From a stack's path, the name of the source tensor that fuses it: "….experts.gate_up_proj" or "….experts.down_proj".
std::string fused_experts_name(std::string_view stack_path);

}  // namespace bitsmith
