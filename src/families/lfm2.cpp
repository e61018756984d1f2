#include <algorithm>
#include <nlohmann/json.hpp>

#include "blocks/short_convolution.h"
#include "families/decoder.h"

namespace bitsmith {

namespace {

// Short gated convolutions in most layers, and attention in the rest. In lfm2_moe, all but the first few layers have
// experts.
class Lfm2 : public Family {
 public:
  std::vector<std::string_view> model_types() const override { return {"lfm2", "lfm2_moe"}; }

  std::string_view defaults(std::string_view model_type) const override {
    if (model_type == "lfm2_moe") {
      return R"({"max_position_embeddings": 128000, "num_key_value_heads": 8, "norm_eps": 1e-5, "rope_theta": 1e6,
                 "tie_word_embeddings": true, "conv_bias": false, "conv_L_cache": 3, "intermediate_size": 7168,
                 "moe_intermediate_size": 1792, "num_dense_layers": 2, "num_experts": 32, "num_experts_per_tok": 4,
                 "use_expert_bias": true, "routed_scaling_factor": 1.0, "norm_topk_prob": true})";
    }
    return R"({"max_position_embeddings": 128000, "num_key_value_heads": 8, "norm_eps": 1e-5, "rope_theta": 1e6,
               "tie_word_embeddings": true, "conv_bias": false, "conv_L_cache": 3, "block_multiple_of": 256,
               "block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": true})";
  }

  void describe(const ConfigFields& fields, ModelConfig& config) const override {
    config.norm.epsilon = static_cast<float>(fields.positive("norm_eps"));
    config.final_norm_name = "embedding_norm";
    config.tied_embeddings = fields.flag("tie_embedding", config.tied_embeddings);
    config.mlx_lm_ignores_rope_scaling = true;
    Attention::Options attention = read_attention(fields, config);
    attention.qkv_bias = attention.output_bias = false;
    attention.qk_norm = config.norm;
    attention.output_name = "out_proj";
    attention.norm_suffix = "_layernorm";
    const ShortConvolution::Options convolution{fields.size("conv_L_cache", kMaxConvWidth, {}, 2),
                                                fields.flag("conv_bias", false)};

    const std::vector<bool> full = full_attention(fields);
    for (Layer& layer : config.layers) {
      Branch mixer{layer.norm("operator_norm", config.norm), {}};
      if (full[layer.index]) {
        mixer.block = layer.block<Attention>("self_attn", attention);
      } else {
        mixer.block = layer.block<ShortConvolution>("conv", convolution);
      }
      layer.add(mixer);
      const Norm norm = layer.norm("ffn_norm", config.norm);
      layer.add({norm, feed_forward(fields, config, layer)});
    }
  }

  void write_mlx_config(const ConfigFields& fields, const ModelConfig& config, Json& json) const override {
    fields.add_defaults(json);
    write_flat_rope(fields, json);
    json["num_key_value_heads"] = read_attention_shape(fields, config).kv_heads;
    if (!sparse(config)) {
      json["block_dim"] = config.hidden;
      json["block_ff_dim"] = listed_width(fields);
    }
    json["layer_types"] = layer_types(full_attention(fields), "conv");
    json["full_attn_idxs"] = full_indices(fields);
  }

  void check(const ConfigFields& fields, const ModelConfig& config, const Json&,
             LoaderFindings& findings) const override {
    check_keys(fields, {"norm_eps", "conv_bias", "conv_L_cache"}, findings);
    if (sparse(config)) {
      check_keys(fields, {"num_experts", "num_dense_layers", "use_expert_bias", "norm_topk_prob"}, findings);
      findings.notes.emplace_back(
          "mlx-vlm's lfm2_moe, which LM Studio uses, routes by a softmax in place of the sigmoid, so it computes other "
          "logits");
    } else {
      check_keys(fields, {"block_dim", "block_multiple_of", "block_ffn_dim_multiplier", "block_auto_adjust_ff_dim"},
                 findings);
    }
    check_plain_head_dim(fields, config, findings);

    findings.require(config.tied_embeddings,
                     "mlx-lm's lfm2 always ties the head to the embedding, so it refuses this model");
    const std::vector<int> full = full_indices(fields);
    findings.require(!full.empty() && std::ssize(full) < config.layer_count(),
                     "mlx-lm's lfm2 fails without both kinds of layer");
    findings.require(
        !fields.given("full_attn_idxs") || std::ranges::is_permutation(fields.indices("full_attn_idxs"), full),
        "config.json: full_attn_idxs disagrees with layer_types, and mlx-lm goes by the first");
  }

  void change_layer_count(const ConfigFields& fields, int layers, Json& text) const override {
    std::vector<bool> full = full_attention(fields);
    for (size_t i = 0; std::ssize(full) < layers; ++i) full.push_back(full[i]);
    full.resize(layers);
    text["layer_types"] = layer_types(full, "conv");
    text.erase("full_attn_idxs");
  }

 private:
  static bool sparse(const ModelConfig& config) { return config.model_type == "lfm2_moe"; }

  static std::shared_ptr<const Block> feed_forward(const ConfigFields& fields, const ModelConfig& config,
                                                   Layer& layer) {
    if (!sparse(config))
      return layer.block<Mlp>("feed_forward", {.width = mlp_width(fields), .gate = "w1", .up = "w3", .down = "w2"});
    if (layer.index < fields.size("num_dense_layers", kMaxLayers, {}, 0)) {
      // Here mlx-lm renames them.
      auto mlp = layer.block<Mlp>("feed_forward", {fields.size("intermediate_size", kMaxWidth)});
      layer.tensor("feed_forward.gate_proj").sources = {{"feed_forward.w1.weight"}};
      layer.tensor("feed_forward.up_proj").sources = {{"feed_forward.w3.weight"}};
      layer.tensor("feed_forward.down_proj").sources = {{"feed_forward.w2.weight"}};
      return mlp;
    }
    MixtureOfExperts::Options experts = read_experts(fields, "moe_intermediate_size");
    experts.renormalize = fields.flag("norm_topk_prob", true);
    experts.sigmoid = {.scale = static_cast<float>(fields.positive("routed_scaling_factor")),
                       .choice_bias = fields.flag("use_expert_bias", true) ? "expert_bias" : "",
                       .least_sum = 1e-6F};
    add_w_sources(experts);
    add_fused_sources(experts);
    return layer.block<MixtureOfExperts>("feed_forward", experts);
  }

  static int listed_width(const ConfigFields& fields) {
    return fields.size(fields.given("block_ff_dim") ? "block_ff_dim" : "intermediate_size", kMaxWidth);
  }

  static int64_t mlp_width(const ConfigFields& fields) {
    int64_t width = listed_width(fields);
    if (!fields.flag("block_auto_adjust_ff_dim", true)) return width;
    // With a null, mlx-lm still rounds the width up and transformers does not.
    constexpr const char* kMultiplier = "block_ffn_dim_multiplier";
    width = 2 * width / 3;
    const double scaled = fields.positive(kMultiplier) * static_cast<double>(width);
    if (fields.is_null(kMultiplier) || scaled < 1 || scaled > kMaxWidth) fields.refuse(kMultiplier, "a number near 1");
    return round_up(static_cast<int64_t>(scaled), fields.size("block_multiple_of", kMaxWidth));
  }

  static std::vector<bool> full_attention(const ConfigFields& fields) {
    std::vector<bool> full = read_full_attention(fields, "conv");
    if (fields.given("layer_types") || !fields.given("full_attn_idxs")) return full;
    const std::vector<int> listed = fields.indices("full_attn_idxs");
    for (int i = 0; i < std::ssize(full); ++i) full[i] = std::ranges::count(listed, i) > 0;
    return full;
  }

  static std::vector<int> full_indices(const ConfigFields& fields) {
    std::vector<int> indices;
    for (int i = 0; const bool full : full_attention(fields)) {
      if (full) indices.push_back(i);
      ++i;
    }
    return indices;
  }
};

}  // namespace

std::unique_ptr<Family> lfm2_family() { return std::make_unique<Lfm2>(); }

}  // namespace bitsmith
