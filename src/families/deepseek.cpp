#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "blocks/latent_attention.h"
#include "families/decoder.h"

namespace bitsmith {

namespace {

// DeepSeek-V3 and the GLM models that follow it: a few dense layers, then experts with a sigmoid router and a shared
// expert. glm4_moe has plain attention, and the other two have latent attention.
class DeepSeek : public Family {
 public:
  std::vector<std::string_view> model_types() const override { return {"deepseek_v3", "glm4_moe", "glm4_moe_lite"}; }

  std::vector<std::pair<std::string_view, std::string_view>> aliases() const override {
    return {{"kimi_k2", "deepseek_v3"}, {"joyai_llm_flash", "deepseek_v3"}};
  }

  std::string_view defaults(std::string_view model_type) const override {
    if (model_type == "glm4_moe") {
      return R"({"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
                 "partial_rotary_factor": 0.5, "attention_bias": false, "use_qk_norm": false, "intermediate_size": 10944,
                 "moe_intermediate_size": 1408, "n_routed_experts": 128, "num_experts_per_tok": 8, "n_shared_experts": 1,
                 "routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
                 "first_k_dense_replace": 1})";
    }
    if (model_type == "glm4_moe_lite") {
      return R"({"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "kv_lora_rank": 512, "q_lora_rank": 768,
                 "qk_rope_head_dim": 64, "qk_nope_head_dim": 192, "v_head_dim": 256, "intermediate_size": 10240,
                 "moe_intermediate_size": 1536, "n_routed_experts": 64, "num_experts_per_tok": 4, "n_shared_experts": 1,
                 "routed_scaling_factor": 1.8, "n_group": 1, "topk_group": 1, "norm_topk_prob": true})";
    }
    return R"({"max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "kv_lora_rank": 512, "q_lora_rank": 1536,
               "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "intermediate_size": 18432,
               "moe_intermediate_size": 2048, "n_routed_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1,
               "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4, "norm_topk_prob": true,
               "first_k_dense_replace": 3})";
  }

  void describe(const ConfigFields& fields, ModelConfig& config) const override {
    read_full_attention(fields);
    if (has_latents(config)) {
      const LatentAttention::Options attention = latent_attention(fields, config);
      for (Layer& layer : config.layers) add_mixer<LatentAttention>(layer, config, "self_attn", attention);
    } else {
      config.mlx_lm_ignores_rope_scaling = true;
      Attention::Options attention = read_attention(fields, config, true);
      attention.output_bias = false;
      if (fields.flag("use_qk_norm", false)) attention.qk_norm = config.norm;
      for (Layer& layer : config.layers) add_mixer<Attention>(layer, config, "self_attn", attention);
    }
    const std::vector<bool> sparse = sparse_layers(fields, config);
    for (Layer& layer : config.layers) {
      if (!sparse[layer.index]) {
        add_feed_forward<Mlp>(layer, config, "mlp", read_mlp(fields));
        continue;
      }
      add_feed_forward<MixtureOfExperts>(layer, config, "mlp", experts(fields, config));
      layer.tensor("mlp.gate").never_quantized = true;
    }
    // The layers for multi-token prediction follow the last.
    for (int extra = 0; extra < fields.size("num_nextn_predict_layers", kMaxLayers, 1, 0); ++extra) {
      config.spare_tensors.push_back(
          {fmt::format("layers.{}.", config.layer_count() + extra), "the layer for multi-token prediction (MTP)"});
    }
  }

  void write_mlx_config(const ConfigFields& fields, const ModelConfig& config, Json& json) const override {
    fields.add_defaults(json);
    write_flat_rope(fields, json);
    json["tie_word_embeddings"] = config.tied_embeddings;
    const std::vector<bool> sparse = sparse_layers(fields, config);
    if (!std::is_sorted(sparse.begin(), sparse.end())) {
      fail(ErrorKind::kInput,
           "config.json: mlp_layer_types has a dense layer after a sparse one, which MLX loaders cannot build");
    }
    json["first_k_dense_replace"] = std::count(sparse.begin(), sparse.end(), false);
    const MixtureOfExperts::Options options = experts(fields, config);
    json["n_routed_experts"] = options.experts;
    json["n_group"] = fields.size("n_group", kMaxExperts);
    json["topk_group"] = fields.size("topk_group", kMaxExperts);
    if (options.shared_width == 0) json["n_shared_experts"] = nullptr;
    if (has_latents(config)) return;
    spell_out_sizes(fields, config, json);
    json["partial_rotary_factor"] = RopeConfig(fields).fraction();
  }

  void check(const ConfigFields& fields, const ModelConfig& config, const Json&,
             LoaderFindings& findings) const override {
    check_flat_config(fields, findings);
    check_untied(config, findings);
    check_keys(fields,
               {"n_routed_experts", "n_shared_experts", "num_experts_per_tok", "routed_scaling_factor", "n_group",
                "topk_group"},
               findings);
    const std::vector<bool> sparse = sparse_layers(fields, config);
    const int dense = fields.size("first_k_dense_replace", kMaxLayers, 1, 0);
    findings.require(
        std::ranges::all_of(config.layers,
                            [&](const Layer& layer) { return sparse[layer.index] == (layer.index >= dense); }),
        "config.json: first_k_dense_replace disagrees with mlp_layer_types, and mlx-lm goes by the first");
    findings.note_if(
        config.model_type == "deepseek_v3",
        "mlx-swift-lm's DeepSeek-V3 knows only kv_b_proj, not mlx-lm's embed_q and unembed_out, so Swift apps refuse "
        "this model");
    note_lone_expert(fields, config, findings);
    if (!has_latents(config)) {
      check_keys(fields, {"rope_scaling", "head_dim", "use_qk_norm", "attention_bias", "partial_rotary_factor"},
                 findings);

    } else if (latent_epsilon(config, true) != latent_epsilon(config, false)) {
      findings.notes.emplace_back(
          "mlx-lm gives the norms inside attention rms_norm_eps, and transformers gives them 1e-6, so a build's logits "
          "differ slightly before any rounding");
    }
  }

 private:
  static bool has_latents(const ModelConfig& config) { return config.model_type != "glm4_moe"; }
  static bool is_lite(const ModelConfig& config) { return config.model_type == "glm4_moe_lite"; }

  static float latent_epsilon(const ModelConfig& config, bool as_mlx_lm) {
    return as_mlx_lm && is_lite(config) ? config.norm.epsilon : 1e-6F;
  }

  static LatentAttention::Options latent_attention(const ConfigFields& fields, ModelConfig& config) {
    fields.require_flag("rope_interleave", true);
    LatentAttention::Options options{
        .heads = fields.size("num_attention_heads", kMaxHeads),
        .query_rank = fields.is_null("q_lora_rank") ? 0 : fields.size("q_lora_rank", kMaxHidden),
        .latent = fields.size("kv_lora_rank", kMaxHeadDim),
        .plain_dim = fields.size("qk_nope_head_dim", kMaxHeadDim),
        .rotary_dim = fields.size("qk_rope_head_dim", kMaxHeadDim),
        .value_dim = fields.size("v_head_dim", kMaxHeadDim),
        .norm = {latent_epsilon(config, config.as_mlx_lm)},
        .bias = fields.flag("attention_bias", false)};
    const RopeConfig rope(fields);
    options.rotary = rope.rotary(options.rotary_dim);
    config.max_positions = rope.context();
    // YaRN's factor here covers the whole head, not only its rotated part.
    double factor = 1;
    const ConfigFields& scaling = rope.settings();
    if (const Json* weight = scaling.find("mscale_all_dim"); weight && *weight != 0) {
      if (rope.type() != "yarn" || !rope.parameters().contains("mscale_all_dim")) {
        scaling.refuse("mscale_all_dim", "absent, unless the rotary is YaRN with mscale and without attention_factor");
      }
      factor += 0.1 * scaling.positive("mscale_all_dim") * std::log(std::max(scaling.positive("factor"), 1.0));
    }
    options.scale = static_cast<float>(factor * factor / std::sqrt(options.plain_dim + options.rotary_dim));
    return options;
  }

  // For glm4_moe_lite, transformers reads only mlp_layer_types, and mlx-lm only the count.
  static std::vector<bool> sparse_layers(const ConfigFields& fields, const ModelConfig& config) {
    if (fields.size("moe_layer_freq", kMaxLayers, 1) != 1)
      fields.refuse("moe_layer_freq", "1, the only form implemented");
    const int dense = fields.size("first_k_dense_replace", kMaxLayers, 1, 0);
    const Json* kinds = is_lite(config) ? fields.find("mlp_layer_types") : nullptr;
    if (is_lite(config) && !kinds && dense != 1 && !config.as_mlx_lm) {
      fields.refuse("first_k_dense_replace", "1, or come with mlp_layer_types, since transformers reads only those");
    }
    std::vector<bool> sparse;
    for (const Layer& layer : config.layers) {
      const bool listed = kinds && kinds->is_array() && kinds->size() == config.layers.size();
      if (kinds && (!listed || ((*kinds)[layer.index] != "dense" && (*kinds)[layer.index] != "sparse"))) {
        fields.refuse("mlp_layer_types", "dense or sparse for each of num_hidden_layers");
      }
      sparse.push_back(kinds ? (*kinds)[layer.index] == "sparse" : layer.index >= dense);
    }
    return sparse;
  }

  static MixtureOfExperts::Options experts(const ConfigFields& fields, const ModelConfig& config) {
    require_silu(fields);
    fields.require_text("scoring_func", "sigmoid");
    fields.require_text("topk_method", "noaux_tc");
    MixtureOfExperts::Options options = read_sigmoid_experts(fields, config);
    if (!fields.is_null("n_shared_experts"))
      options.shared_width = options.width * fields.size("n_shared_experts", 16, {}, 0);

    add_fused_sources(options);
    return options;
  }
};

}  // namespace

std::unique_ptr<Family> deepseek_family() { return std::make_unique<DeepSeek>(); }

}  // namespace bitsmith
