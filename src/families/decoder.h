#pragma once

#include "blocks/attention.h"
#include "blocks/mixture.h"
#include "families/family.h"
#include "families/rope_config.h"

// What most families have in common with Llama: its config keys, its layer, and what loaders ask of those keys.
namespace bitsmith {

// Heads and their size, with scores scaled by 1/√head_dim.
AttentionShape read_attention_shape(const ConfigFields& fields, const ModelConfig& config);
// That shape, the rotary and attention_bias. It lengthens config.max_positions if the rotary does.
Attention::Options read_attention(const ConfigFields& fields, ModelConfig& config, bool partial_rotary = false);
// The widths of a gated DeltaNet.
DeltaNet read_delta_net(const ConfigFields& fields, const ModelConfig& config);
// time_step_limit, the ends of a state space's step.
void read_step_limits(const ConfigFields& fields, const char* key, StateSpace& space);
// sliding_window, or 0 if it is null or hides nothing.
int read_window(const ConfigFields& fields, const ModelConfig& config);
// hidden_act must be SiLU.
void require_silu(const ConfigFields& fields);
Mlp::Options read_mlp(const ConfigFields& fields);
// The number of experts and of those chosen, under either of their usual names.
MixtureOfExperts::Options read_experts(const ConfigFields& fields, const char* width_key);
// Those of DeepSeek-V3's keys: n_routed_experts in groups, with a sigmoid router. mlx-lm leaves one expert's weight
// alone.
MixtureOfExperts::Options read_sigmoid_experts(const ConfigFields& fields, const ModelConfig& config);
void note_lone_expert(const ConfigFields& fields, const ModelConfig& config, LoaderFindings& findings);
// Mixtral's: "experts.7.w1.weight" and so on.
void add_w_sources(MixtureOfExperts::Options& experts);
// For a block_sparse_moe that transformers 5 holds as an mlp.
void add_mlp_sources(Layer& layer);
// Adds the sources' usual names for experts: "experts.7.up_proj.weight", or "experts.gate_up_proj" and so on.
void add_numbered_sources(MixtureOfExperts::Options& experts);
void add_fused_sources(MixtureOfExperts::Options& experts, const std::string& gate_up = "experts.gate_up_proj",
                       const std::string& down = "experts.down_proj");

// For each layer, whether it has full attention and not `other`. That comes from layer_types if the config has it, and
// else every `period`th layer has. With an empty `other`, all must have.
std::vector<bool> read_full_attention(const ConfigFields& fields, std::string_view other = {}, int period = 1);
// The period that gives these layers, which is all that MLX loaders go by. 0 if none does.
int full_attention_period(const std::vector<bool>& full);
// The same, but then it is an error.
int require_period(const std::vector<bool>& full);
// The other way round, as layer_types.
Json layer_types(const std::vector<bool>& full, const char* other);
// Refuses use_sliding_window only if a layer from `first_sliding` on would really see less than its whole sequence.
void require_no_window(const ConfigFields& fields, const ModelConfig& config, int first_sliding);

// Llama's two branches: each is a norm, then the block. A family adds them in this order.
template <class Kind>
void add_mixer(Layer& layer, const ModelConfig& config, const std::string& path,
               const typename Kind::Options& options) {
  layer.add({layer.norm("input_layernorm", config.norm), layer.block<Kind>(path, options)});
}
template <class Kind>
void add_feed_forward(Layer& layer, const ModelConfig& config, const std::string& path,
                      const typename Kind::Options& options) {
  layer.add({layer.norm("post_attention_layernorm", config.norm), layer.block<Kind>(path, options)});
}

// For each layer of a model with DeltaNets, whether it has attention in their place.
std::vector<bool> read_hybrid_layers(const ConfigFields& fields);

// Loaders go by full_attention_interval and ignore layer_types.
void check_hybrid_interval(const ConfigFields& fields, const ModelConfig& config, LoaderFindings& findings);

// MLX loaders have defaults of their own, or none, so no size is left to a default.
void spell_out_sizes(const ConfigFields& fields, const ModelConfig& config, Json& out);
// rope_theta and rope_scaling, which transformers 5 no longer saves.
void write_flat_rope(const ConfigFields& fields, Json& out);
// `default_base` is the base that loaders take when rope_theta is absent, if they have one.
void check_flat_config(const ConfigFields& fields, LoaderFindings& findings, std::optional<double> default_base = {});
// For loaders that always derive the head size from the hidden size.
void check_plain_head_dim(const ConfigFields& fields, const ModelConfig& config, LoaderFindings& findings);
// Says nothing unless config.mlx_lm_ignores_rope_scaling, which a family sets before read_attention.
void check_unscaled_rope(const ConfigFields& fields, const ModelConfig& config, LoaderFindings& findings);
void note_unknown_to_swift(const ModelConfig& config, LoaderFindings& findings);
// For loaders that always look for a head.
void check_untied(const ModelConfig& config, LoaderFindings& findings);
// For keys that mlx-lm needs, or for which it has another default than transformers. A null counts as given.
void check_keys(const ConfigFields& fields, std::initializer_list<const char*> keys, LoaderFindings& findings);
// For loaders that see the whole sequence whatever sliding_window says.
void note_ignored_window(const ConfigFields& fields, const ModelConfig& config, LoaderFindings& findings);

}  // namespace bitsmith
