#include "model/tensor_table.h"

#include <fmt/format.h>

namespace bitsmith {

namespace {

class TableBuilder {
 public:
  explicit TableBuilder(const ModelConfig& config) : config_(config), prefixes_(mlx_prefixes(config)) {}

  std::vector<TensorInfo> build() {
    enter(kOutsideLayers, prefixes_.body);
    matrix(Role::kEmbedding, TensorClass::kEmbeddings, "embed_tokens", config_.vocab, config_.hidden);
    for (int layer = 0; layer < config_.layer_count(); ++layer) {
      enter(layer, fmt::format("{}layers.{}.", prefixes_.body, layer));
      vector(Role::kMixerNorm, "input_layernorm.weight", config_.hidden);
      config_.layers[layer].delta_net ? add_delta_net() : add_attention();
      vector(Role::kFeedForwardNorm, "post_attention_layernorm.weight", config_.hidden);
      config_.layers[layer].experts ? add_experts() : add_mlp();
    }
    enter(kOutsideLayers, prefixes_.body);
    vector(Role::kFinalNorm, "norm.weight", config_.hidden);
    enter(kOutsideLayers, prefixes_.head);
    if (!config_.tied_embeddings) matrix(Role::kHead, TensorClass::kHead, "lm_head", config_.vocab, config_.hidden);
    return std::move(table_);
  }

 private:
  void enter(int layer, std::string prefix) {
    layer_ = layer;
    prefix_ = std::move(prefix);
  }

  void matrix(Role role, TensorClass kind, const char* name, int64_t rows, int64_t cols, int64_t count = 1) {
    table_.push_back({role, layer_, kind, count, rows, cols, prefix_ + name});
  }

  void vector(Role role, const char* name, int64_t size) { matrix(role, TensorClass::kUnquantized, name, 1, size); }

  void add_attention() {
    constexpr TensorClass kClass = TensorClass::kAttention;
    const int64_t width = int64_t{config_.heads} * config_.head_dim;
    const int64_t query = config_.attention_gate ? 2 * width : width;
    const int64_t key = int64_t{config_.kv_heads} * config_.head_dim;
    matrix(Role::kQuery, kClass, "self_attn.q_proj", query, config_.hidden);
    matrix(Role::kKey, kClass, "self_attn.k_proj", key, config_.hidden);
    matrix(Role::kValue, kClass, "self_attn.v_proj", key, config_.hidden);
    matrix(Role::kAttentionOut, kClass, "self_attn.o_proj", config_.hidden, width);
    if (config_.qk_norm) {
      vector(Role::kQueryNorm, "self_attn.q_norm.weight", config_.head_dim);
      vector(Role::kKeyNorm, "self_attn.k_norm.weight", config_.head_dim);
    }
    if (config_.qkv_bias) {
      vector(Role::kQueryBias, "self_attn.q_proj.bias", query);
      vector(Role::kKeyBias, "self_attn.k_proj.bias", key);
      vector(Role::kValueBias, "self_attn.v_proj.bias", key);
    }
    if (config_.attention_out_bias) vector(Role::kAttentionOutBias, "self_attn.o_proj.bias", config_.hidden);
  }

  void add_delta_net() {
    constexpr TensorClass kClass = TensorClass::kDeltaNet, kSmall = TensorClass::kUnquantized;
    const int64_t heads = config_.delta_value_heads, values = heads * config_.delta_value_dim;
    const int64_t channels = 2 * int64_t{config_.delta_key_heads} * config_.delta_key_dim + values;
    matrix(Role::kDeltaQkv, kClass, "linear_attn.in_proj_qkv", channels, config_.hidden);
    matrix(Role::kDeltaZ, kClass, "linear_attn.in_proj_z", values, config_.hidden);
    matrix(Role::kDeltaA, kSmall, "linear_attn.in_proj_a", heads, config_.hidden);
    matrix(Role::kDeltaB, kSmall, "linear_attn.in_proj_b", heads, config_.hidden);
    matrix(Role::kDeltaOut, kClass, "linear_attn.out_proj", config_.hidden, values);
    matrix(Role::kDeltaConv, kSmall, "linear_attn.conv1d.weight", channels, config_.conv_width);
    vector(Role::kDeltaALog, "linear_attn.A_log", heads);
    vector(Role::kDeltaDtBias, "linear_attn.dt_bias", heads);
    vector(Role::kDeltaNorm, "linear_attn.norm.weight", config_.delta_value_dim);
  }

  void add_mlp() {
    matrix(Role::kMlpGate, TensorClass::kMlp, "mlp.gate_proj", config_.mlp_width, config_.hidden);
    matrix(Role::kMlpUp, TensorClass::kMlp, "mlp.up_proj", config_.mlp_width, config_.hidden);
    matrix(Role::kMlpDown, TensorClass::kMlp, "mlp.down_proj", config_.hidden, config_.mlp_width);
    if (!config_.mlp_bias) return;
    vector(Role::kMlpGateBias, "mlp.gate_proj.bias", config_.mlp_width);
    vector(Role::kMlpUpBias, "mlp.up_proj.bias", config_.mlp_width);
    vector(Role::kMlpDownBias, "mlp.down_proj.bias", config_.hidden);
  }

  void add_experts() {
    constexpr TensorClass kRouted = TensorClass::kRoutedExperts, kShared = TensorClass::kSharedExpert;
    const int64_t hidden = config_.hidden, width = config_.expert_width, shared = config_.shared_expert_width;
    matrix(Role::kRouter, TensorClass::kUnquantized, "mlp.gate", config_.experts, hidden);
    matrix(Role::kExpertGate, kRouted, "mlp.switch_mlp.gate_proj", width, hidden, config_.experts);
    matrix(Role::kExpertUp, kRouted, "mlp.switch_mlp.up_proj", width, hidden, config_.experts);
    matrix(Role::kExpertDown, kRouted, "mlp.switch_mlp.down_proj", hidden, width, config_.experts);
    if (shared == 0) return;
    matrix(Role::kSharedGate, kShared, "mlp.shared_expert.gate_proj", shared, hidden);
    matrix(Role::kSharedUp, kShared, "mlp.shared_expert.up_proj", shared, hidden);
    matrix(Role::kSharedDown, kShared, "mlp.shared_expert.down_proj", hidden, shared);
    matrix(Role::kSharedSwitch, TensorClass::kUnquantized, "mlp.shared_expert_gate", 1, hidden);
  }

  const ModelConfig& config_;
  NamePrefixes prefixes_;
  int layer_ = kOutsideLayers;
  std::string prefix_;
  std::vector<TensorInfo> table_;
};

std::string_view before_stack_name(std::string_view path) { return path.substr(0, path.rfind("switch_mlp.")); }

}  // namespace

std::string_view class_name(TensorClass tensor_class) {
  constexpr std::string_view kNames[] = {"routed_experts", "shared_expert", "mlp",  "deltanet",
                                         "attention",      "embeddings",    "head", "unquantized"};
  return kNames[static_cast<int>(tensor_class)];
}

std::vector<TensorInfo> tensor_table(const ModelConfig& config) { return TableBuilder(config).build(); }

NamePrefixes mlx_prefixes(const ModelConfig& config) {
  return config.shifted_norms ? NamePrefixes{"language_model.model.", "language_model."} : NamePrefixes{"model.", ""};
}

NamePrefixes hugging_face_prefixes(const ModelConfig& config) {
  return {config.shifted_norms ? "model.language_model." : "model.", ""};
}

std::string prefixed_name(const TensorInfo& tensor, const NamePrefixes& prefixes) {
  if (tensor.role == Role::kHead) return prefixes.head + "lm_head";
  constexpr std::string_view kPrefixEnd = "model.";
  return prefixes.body + tensor.name.substr(tensor.name.rfind(kPrefixEnd) + kPrefixEnd.size());
}

std::string expert_path(std::string_view stack_path, int64_t expert) {
  return fmt::format("{}experts.{}{}", before_stack_name(stack_path), expert, stack_path.substr(stack_path.rfind('.')));
}

std::string fused_experts_name(std::string_view stack_path) {
  return fmt::format("{}experts.{}", before_stack_name(stack_path),
                     stack_path.ends_with("down_proj") ? "down_proj" : "gate_up_proj");
}

}  // namespace bitsmith
