#include "families/decoder.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"

namespace bitsmith {

AttentionShape read_attention_shape(const ConfigFields& fields, const ModelConfig& config) {
  constexpr const char* kKeyHeads = "num_key_value_heads";
  AttentionShape shape{.heads = fields.size("num_attention_heads", kMaxHeads)};
  shape.kv_heads = fields.size(kKeyHeads, kMaxHeads, shape.heads);
  if (shape.heads % shape.kv_heads != 0) {
    if (fields.given(kKeyHeads)) fields.refuse(kKeyHeads, "a divisor of num_attention_heads");
    shape.kv_heads = shape.heads;
  }
  shape.head_dim = fields.size("head_dim", kMaxHeadDim, config.hidden / shape.heads);
  shape.scale = 1 / std::sqrt(static_cast<float>(shape.head_dim));
  return shape;
}

Attention::Options read_attention(const ConfigFields& fields, ModelConfig& config, bool partial_rotary) {
  const RopeConfig rope(fields);
  Attention::Options options{read_attention_shape(fields, config)};
  const bool unscaled = config.as_mlx_lm && config.mlx_lm_ignores_rope_scaling;
  const int head_dim = options.shape.head_dim;
  options.rotary = unscaled ? rope.unscaled(head_dim, partial_rotary) : rope.rotary(head_dim, partial_rotary);
  if (std::vector<float>& frequencies = options.rotary.frequencies;
      frequencies.size() == config.rotary_divisors.size()) {
    std::ranges::transform(frequencies, std::exchange(config.rotary_divisors, {}), frequencies.begin(), std::divides());
  }
  options.qkv_bias = options.output_bias = fields.flag("attention_bias", false);
  if (!unscaled) config.max_positions = rope.context();
  return options;
}

DeltaNet read_delta_net(const ConfigFields& fields, const ModelConfig& config) {
  const DeltaNet net{.key_heads = fields.size("linear_num_key_heads", kMaxHeads, 16),
                     .value_heads = fields.size("linear_num_value_heads", kMaxHeads, 32),
                     .key_dim = fields.size("linear_key_head_dim", kMaxHeadDim, 128),
                     .value_dim = fields.size("linear_value_head_dim", kMaxHeadDim, 128),
                     .conv_width = fields.size("linear_conv_kernel_dim", kMaxConvWidth, 4, 2),
                     .norm_epsilon = config.norm.epsilon};
  if (net.value_heads % net.key_heads != 0) {
    fields.refuse("linear_num_value_heads", "a multiple of linear_num_key_heads");
  }
  return net;
}

void read_step_limits(const ConfigFields& fields, const char* key, StateSpace& space) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  const Json limits = fields.find(key) ? *fields.find(key) : Json{0, kLargest};
  const auto end = [&](size_t index) -> double {
    if (!limits.is_array() || limits.size() != 2) return -1;
    // transformers 5 spells infinity so.
    if (member_or_null(limits[index], "__float__") == "Infinity") return kLargest;
    return limits[index].is_number() ? std::min(limits[index].get<double>(), kLargest) : -1;
  };
  if (!(end(0) >= 0 && end(1) >= end(0))) fields.refuse(key, "a lower and an upper limit, neither below 0");
  space.least_step = static_cast<float>(end(0));
  space.most_step = static_cast<float>(end(1));
}

int read_window(const ConfigFields& fields, const ModelConfig& config) {
  if (fields.is_null("sliding_window") || !fields.find("sliding_window")) return 0;
  const int window = fields.size("sliding_window", kMaxPositions);
  return window < config.max_positions ? window : 0;
}

void require_silu(const ConfigFields& fields) {
  const std::string activation = fields.text("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") fields.refuse("hidden_act", "silu for this model_type");
}

Mlp::Options read_mlp(const ConfigFields& fields) {
  require_silu(fields);
  return {fields.size("intermediate_size", kMaxWidth)};
}

MixtureOfExperts::Options read_experts(const ConfigFields& fields, const char* width_key) {
  require_silu(fields);
  const int experts = fields.size(fields.find("num_local_experts") ? "num_local_experts" : "num_experts", kMaxExperts);
  return {experts, fields.size("num_experts_per_tok", experts), fields.size(width_key, kMaxWidth)};
}

namespace {

bool renormalizes(const ConfigFields& fields) {
  return !fields.is_null("norm_topk_prob") && fields.flag("norm_topk_prob", true);
}

}  // namespace

MixtureOfExperts::Options read_sigmoid_experts(const ConfigFields& fields, const ModelConfig& config) {
  const int count =
      fields.size(fields.given("num_local_experts") ? "num_local_experts" : "n_routed_experts", kMaxExperts);
  const int groups = fields.size("n_group", count), top_groups = fields.size("topk_group", groups);
  if (count % groups != 0 || (groups > 1 && count / groups < 2)) {
    fields.refuse("n_group", "a divisor of n_routed_experts that leaves two or more in a group");
  }
  MixtureOfExperts::Options options{count, fields.size("num_experts_per_tok", count / groups * top_groups),
                                    fields.size("moe_intermediate_size", kMaxWidth)};
  options.shared = "shared_experts";
  options.shared_gate = false;
  options.renormalize = renormalizes(fields) && (options.top_k > 1 || !config.as_mlx_lm);
  options.sigmoid = {groups, top_groups, static_cast<float>(fields.positive("routed_scaling_factor"))};
  add_numbered_sources(options);
  return options;
}

void note_lone_expert(const ConfigFields& fields, const ModelConfig& config, LoaderFindings& findings) {
  findings.note_if(config.top_k == 1 && renormalizes(fields),
                   "with one expert a token, mlx-lm ignores norm_topk_prob, so a build computes other logits than "
                   "transformers does");
}

void add_w_sources(MixtureOfExperts::Options& experts) {
  experts.gate_sources.push_back({"experts.{}.w1.weight"});
  experts.up_sources.push_back({"experts.{}.w3.weight"});
  experts.down_sources.push_back({"experts.{}.w2.weight"});
}

void add_mlp_sources(Layer& layer) {
  layer.tensor("block_sparse_moe.switch_mlp.gate_proj").sources.push_back({"mlp.experts.gate_up_proj", 0, 2});
  layer.tensor("block_sparse_moe.switch_mlp.up_proj").sources.push_back({"mlp.experts.gate_up_proj", 1, 2});
  layer.tensor("block_sparse_moe.switch_mlp.down_proj").sources.push_back({"mlp.experts.down_proj"});
  layer.tensor("block_sparse_moe.gate").sources = {{"block_sparse_moe.gate.weight"}, {"mlp.gate.weight"}};
}

void add_numbered_sources(MixtureOfExperts::Options& experts) {
  experts.gate_sources.push_back({"experts.{}.gate_proj.weight"});
  experts.up_sources.push_back({"experts.{}.up_proj.weight"});
  experts.down_sources.push_back({"experts.{}.down_proj.weight"});
}

void add_fused_sources(MixtureOfExperts::Options& experts, const std::string& gate_up, const std::string& down) {
  experts.gate_sources.push_back({gate_up, 0, 2});
  experts.up_sources.push_back({gate_up, 1, 2});
  experts.down_sources.push_back({down});
}

std::vector<bool> read_full_attention(const ConfigFields& fields, std::string_view other, int period) {
  std::vector<bool> full(fields.size("num_hidden_layers", kMaxLayers));
  const Json* kinds = fields.find("layer_types");
  if (kinds && (!kinds->is_array() || kinds->size() != full.size())) {
    fields.refuse("layer_types", "a list with one entry for each of num_hidden_layers");
  }
  for (size_t i = 0; i < full.size(); ++i) {
    full[i] = kinds ? (*kinds)[i] == "full_attention" : (i + 1) % period == 0;
    if (kinds && !full[i] && (other.empty() || (*kinds)[i] != std::string(other))) {
      fields.refuse("layer_types", fmt::format("only full_attention{}{}", other.empty() ? "" : " and ", other));
    }
  }
  return full;
}

int full_attention_period(const std::vector<bool>& full) {
  const size_t period = std::find(full.begin(), full.end(), true) - full.begin() + 1;
  for (size_t i = 0; i < full.size(); ++i) {
    if (full[i] != ((i + 1) % period == 0)) return 0;
  }
  return static_cast<int>(period);
}

int require_period(const std::vector<bool>& full) {
  if (const int period = full_attention_period(full)) return period;
  fail(ErrorKind::kInput,
       "config.json: layer_types does not repeat at one interval, and MLX loaders can build no other model");
}

Json layer_types(const std::vector<bool>& full, const char* other) {
  Json kinds = Json::array();
  for (const bool is_full : full) kinds.push_back(is_full ? "full_attention" : other);
  return kinds;
}

void require_no_window(const ConfigFields& fields, const ModelConfig& config, int first_sliding) {
  const std::vector<bool> full = read_full_attention(fields, "sliding_attention");
  const bool slides = fields.given("layer_types") ? std::count(full.begin(), full.end(), false) > 0
                                                  : first_sliding < config.layer_count();
  if (!slides || !fields.flag("use_sliding_window", false)) return;
  // A null turns the window off, but an absent one is 4,096.
  if (fields.is_null("sliding_window")) return;
  if (fields.size("sliding_window", kMaxPositions, 4096) < config.max_positions) {
    fields.refuse("use_sliding_window", "false: MLX loaders have no sliding window for this model_type");
  }
}

std::vector<bool> read_hybrid_layers(const ConfigFields& fields) {
  return read_full_attention(fields, "linear_attention", fields.size("full_attention_interval", kMaxLayers + 1, 4));
}

void check_hybrid_interval(const ConfigFields& fields, const ModelConfig& config, LoaderFindings& findings) {
  const int interval = fields.size("full_attention_interval", kMaxLayers + 1, 4);
  const int period = full_attention_period(read_hybrid_layers(fields));
  findings.require(interval == period || (period > config.layer_count() && interval > period),
                   "config.json: full_attention_interval disagrees with layer_types, and loaders go by the interval");
}

void spell_out_sizes(const ConfigFields& fields, const ModelConfig& config, Json& out) {
  const AttentionShape shape = read_attention_shape(fields, config);
  if (!fields.given("rms_norm_eps")) out["rms_norm_eps"] = fields.positive("rms_norm_eps", 1e-6);
  out["num_key_value_heads"] = shape.kv_heads;
  out["head_dim"] = shape.head_dim;
  out["max_position_embeddings"] = fields.size("max_position_embeddings", kMaxPositions);
  out["tie_word_embeddings"] = config.tied_embeddings;
}

void write_flat_rope(const ConfigFields& fields, Json& out) {
  const RopeConfig rope(fields);
  if (out.contains("rope_parameters")) out["rope_parameters"] = rope.parameters();
  out["rope_theta"] = rope.base();
  out["rope_scaling"] = rope.scaling();
}

void Family::write_mlx_config(const ConfigFields& fields, const ModelConfig& config, Json& json) const {
  spell_out_sizes(fields, config, json);
  write_flat_rope(fields, json);
}

void check_flat_config(const ConfigFields& fields, LoaderFindings& findings, std::optional<double> default_base) {
  const RopeConfig rope(fields);
  findings.require(
      fields.given("rope_theta") ? fields.positive("rope_theta") == rope.base() : default_base == rope.base(),
      "config.json has no top-level rope_theta, or a stale one, so loaders fail or use a wrong rotary "
      "base; add it");
  findings.require(
      rope.type() == "default" || fields.given("rope_scaling"),
      "config.json has its rotary scaling only in rope_parameters, which loaders ignore; add rope_scaling");
  findings.require(fields.given("tie_word_embeddings"),
                   "config.json has no tie_word_embeddings, and loaders disagree on its default; add it");
  rope.check(findings);
}

void check_plain_head_dim(const ConfigFields& fields, const ModelConfig& config, LoaderFindings& findings) {
  const AttentionShape shape = read_attention_shape(fields, config);
  findings.require(shape.head_dim == config.hidden / shape.heads,
                   fmt::format("mlx-lm's {} ignores head_dim, so it refuses this model", config.model_type));
}

void check_unscaled_rope(const ConfigFields& fields, const ModelConfig& config, LoaderFindings& findings) {
  const std::string rope = config.mlx_lm_ignores_rope_scaling ? RopeConfig(fields).type() : "default";
  if (rope == "default" || rope == "dynamic") return;
  findings.problems.push_back(fmt::format(
      "mlx-lm's {} ignores rope_scaling ({}), so a build computes other logits than transformers does, and is scored "
      "so; to fit it to what mlx-lm runs, remove the scaling from the source's config.json",
      config.model_type, rope));
}

void note_unknown_to_swift(const ModelConfig& config, LoaderFindings& findings) {
  findings.notes.push_back(fmt::format("mlx-swift-lm has no {}, so Swift apps refuse this model", config.model_type));
}

void check_untied(const ModelConfig& config, LoaderFindings& findings) {
  findings.require(
      !config.tied_embeddings,
      fmt::format("mlx-lm's {} cannot tie the head to the embedding, so it refuses this model", config.model_type));
}

void check_keys(const ConfigFields& fields, std::initializer_list<const char*> keys, LoaderFindings& findings) {
  for (const char* key : keys) {
    findings.require(fields.json().contains(key),
                     fmt::format("config.json has no {}, so mlx-lm fails or takes a default of its own; add it", key));
  }
}

void note_ignored_window(const ConfigFields& fields, const ModelConfig& config, LoaderFindings& findings) {
  if (const int window = read_window(fields, config)) {
    findings.notes.push_back(fmt::format(
        "mlx-lm's {} ignores sliding_window, so past {} tokens a build computes other logits than transformers does",
        config.model_type, window));
  }
}

}  // namespace bitsmith
