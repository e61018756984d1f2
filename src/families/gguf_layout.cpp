#include "families/gguf_layout.h"

#include "base/error.h"

namespace bitsmith {

namespace {

std::string_view parameter_suffix(const TensorInfo& tensor) {
  for (const std::string_view suffix : {".weight", ".bias"}) {
    if (tensor.role.ends_with(suffix)) return suffix;
  }
  return {};
}

}  // namespace

int64_t Transposition::place(int64_t index) const {
  if (index < start) return index;
  const int64_t run = (index - start) / width % (outer * inner);
  return index + (run % inner * outer + run / inner - run) * width;
}

GgufLayout::GgufLayout(std::string architecture_name, const AttentionShape& attention, double rotary_base)
    : architecture(std::move(architecture_name)) {
  constexpr std::pair<const char*, const char*> kUsualNames[] = {
      {"embed_tokens", "token_embd"},
      {"norm", "output_norm"},
      {"lm_head", "output"},
      {"input_layernorm", "attn_norm"},
      {"post_attention_layernorm", "ffn_norm"},
      {"self_attn.q_proj", "attn_q"},
      {"self_attn.k_proj", "attn_k"},
      {"self_attn.v_proj", "attn_v"},
      {"self_attn.o_proj", "attn_output"},
      {"self_attn.q_norm", "attn_q_norm"},
      {"self_attn.k_norm", "attn_k_norm"},
      {"mlp.gate_proj", "ffn_gate"},
      {"mlp.up_proj", "ffn_up"},
      {"mlp.down_proj", "ffn_down"},
      {"mlp.gate", "ffn_gate_inp"},
      {"mlp.switch_mlp.gate_proj", "ffn_gate_exps"},
      {"mlp.switch_mlp.up_proj", "ffn_up_exps"},
      {"mlp.switch_mlp.down_proj", "ffn_down_exps"},
      {"mlp.shared_expert_gate", "ffn_gate_inp_shexp"},
      {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
      {"mlp.shared_expert.up_proj", "ffn_up_shexp"},
      {"mlp.shared_expert.down_proj", "ffn_down_shexp"},
  };
  for (const auto& [role, name] : kUsualNames) modules[role].name = name;
  settings["attention.head_count"] = attention.heads;
  settings["attention.head_count_kv"] = attention.kv_heads;
  settings["rope.freq_base"] = rotary_base;
}

void GgufLayout::interleave_rotary_pairs(const AttentionShape& attention) {
  for (const char* role : {"self_attn.q_proj", "self_attn.k_proj"}) modules[role].outputs = {2, attention.head_dim / 2};
}

const GgufModule& GgufLayout::module(const TensorInfo& tensor) const {
  const auto found = modules.find(tensor.role.substr(0, tensor.role.size() - parameter_suffix(tensor).size()));
  BITSMITH_CHECK(found != modules.end());
  return found->second;
}

std::string GgufLayout::stored_name(const TensorInfo& tensor, std::string_view in_place_of) const {
  return fmt::format("{}{}{}", tensor.layer == kOutsideLayers ? "" : fmt::format("blk.{}.", tensor.layer),
                     in_place_of.empty() ? std::string_view(module(tensor).name) : in_place_of,
                     tensor.is_matrix() ? ".weight" : parameter_suffix(tensor));
}

const std::vector<GgufFusion>& gguf_fusions() {
  static const std::vector<GgufFusion> fusions = {{"attn_qkv", {"attn_q", "attn_k", "attn_v"}},
                                                  {"ffn_gate_up_exps", {"ffn_gate_exps", "ffn_up_exps"}},
                                                  {"attn_qkv_gate", {"attn_qkv", "attn_gate"}},
                                                  {"ssm_beta_alpha", {"ssm_beta", "ssm_alpha"}}};
  return fusions;
}

}  // namespace bitsmith
