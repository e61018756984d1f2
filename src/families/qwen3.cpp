#include <algorithm>
#include <nlohmann/json.hpp>

#include "families/qwen_parts.h"

namespace bitsmith {

namespace {

// Llama, with norms on the queries and keys. In qwen3_moe, some or all layers have experts. Qwen3-VL is either beside a
// vision tower; for text, its three rotary positions are all the same.
class Qwen3 : public Family {
 public:
  std::vector<std::string_view> model_types() const override {
    return {"qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe"};
  }

  std::string_view defaults(std::string_view model_type) const override {
    if (model_type == "qwen3_vl_moe") {
      return R"({"max_position_embeddings": 128000, "num_key_value_heads": 16, "rope_theta": 5e5, "decoder_sparse_step": 1})";
    }
    if (model_type == "qwen3_vl") {
      return R"({"max_position_embeddings": 128000, "num_key_value_heads": 32, "head_dim": 128, "rope_theta": 5e5})";
    }
    if (model_type == "qwen3_moe") {
      return R"({"max_position_embeddings": 32768, "num_key_value_heads": 4, "decoder_sparse_step": 1})";
    }
    return R"({"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128, "max_window_layers": 28})";
  }

  void describe(const ConfigFields& fields, ModelConfig& config) const override {
    config.mlx_lm_ignores_rope_scaling = sparse(config);
    Attention::Options attention = read_attention(fields, config);
    attention.qk_norm = config.norm;
    if (sees(config)) {
      use_qwen_vision_names(config);
    } else {
      require_no_window(fields, config, sparse(config) ? 0 : fields.size("max_window_layers", kMaxPositions, {}, 0));
    }
    const std::vector<int> dense_layers = fields.indices("mlp_only_layers");
    for (Layer& layer : config.layers) {
      add_mixer<Attention>(layer, config, "self_attn", attention);
      if (sparse(config) && (layer.index + 1) % fields.size("decoder_sparse_step", kMaxLayers + 1) == 0 &&
          std::ranges::count(dense_layers, layer.index) == 0) {
        add_feed_forward<MixtureOfExperts>(layer, config, "mlp", experts(fields, config));
      } else {
        add_feed_forward<Mlp>(layer, config, "mlp", read_mlp(fields));
      }
    }
    config.gguf = {std::string(sees(config) ? "qwen3vl" : "qwen3") + (sparse(config) ? "moe" : ""), attention.shape,
                   RopeConfig(fields).base()};
  }

  void write_mlx_config(const ConfigFields& fields, const ModelConfig& config, Json& json) const override {
    if (!sees(config)) return write_text_config(fields, config, json);
    Json text = fields.json();
    write_text_config(fields, config, text);
    // mlx-vlm finds the positions of images there.
    text["rope_scaling"] = RopeConfig(fields).parameters();
    text["rope_scaling"].erase("rope_theta");
    if (!text["rope_scaling"].contains("mrope_section"))
      text["rope_scaling"]["mrope_section"] = std::vector<int>{24, 20, 20};
    nest_text_config(text, config, json);
    // transformers 5 saves a name of its own for the tower, which mlx-vlm refuses.
    if (json.value("vision_config", Json()).is_object()) json["vision_config"]["model_type"] = config.model_type;
  }

  void check(const ConfigFields& fields, const ModelConfig& config, const Json&,
             LoaderFindings& findings) const override {
    check_flat_config(fields, findings);
    findings.require(!fields.flag("attention_bias", false),
                     "mlx-lm's Qwen3 has no attention biases, so it refuses this model");
    if (!sparse(config)) return;
    if (sees(config)) check_untied(config, findings);
    findings.require(fields.given("num_experts"),
                     "config.json has no num_experts, and loaders do not read num_local_experts; add it");
  }

 private:
  static bool sparse(const ModelConfig& config) { return config.model_type.ends_with("_moe"); }
  static bool sees(const ModelConfig& config) { return config.model_type.starts_with("qwen3_vl"); }

  static void write_text_config(const ConfigFields& fields, const ModelConfig& config, Json& json) {
    spell_out_sizes(fields, config, json);
    if (sparse(config)) {
      const MixtureOfExperts::Options options = experts(fields, config);
      json["num_experts"] = options.experts;
      json["norm_topk_prob"] = options.renormalize;
      if (!fields.given("decoder_sparse_step")) json["decoder_sparse_step"] = 1;
      if (!fields.given("mlp_only_layers")) json["mlp_only_layers"] = Json::array();
      if (!fields.given("intermediate_size")) json["intermediate_size"] = options.width;
    }
    write_flat_rope(fields, json);
  }

  static MixtureOfExperts::Options experts(const ConfigFields& fields, const ModelConfig& config) {
    MixtureOfExperts::Options options = read_experts(fields, "moe_intermediate_size");
    options.renormalize = sees(config) || fields.flag("norm_topk_prob", false);
    if (sees(config)) {
      // Its experts are published transposed. transformers tells that by their shape, and takes a square as it is.
      if (2 * options.width != config.hidden) {
        options.gate_sources = {{"experts.gate_up_proj", 0, 2, Packing::kColumns}};
        options.up_sources = {{"experts.gate_up_proj", 1, 2, Packing::kColumns}};
      }
      if (options.width != config.hidden) options.down_sources = {{"experts.down_proj", 0, 1, Packing::kColumns}};
    } else {
      add_numbered_sources(options);
    }
    add_fused_sources(options);
    return options;
  }
};

}  // namespace

std::unique_ptr<Family> qwen3_family() { return std::make_unique<Qwen3>(); }

}  // namespace bitsmith
