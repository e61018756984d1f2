#include <algorithm>
#include <nlohmann/json.hpp>

#include "families/decoder.h"

namespace bitsmith {

namespace {

// Llama with an optional window. Mixtral has experts, Ministral 3 strengthens its queries as positions grow, and
// mistral3 puts a vision tower beside Mistral or Ministral 3.
class Mistral : public Family {
 public:
  std::vector<std::string_view> model_types() const override {
    return {"mistral", "mistral3", "ministral3", "mixtral"};
  }

  std::vector<std::pair<std::string_view, std::string_view>> aliases() const override {
    return {{"ministral", "mistral"}};
  }

  std::string_view defaults(std::string_view model_type) const override {
    if (model_type == "mixtral") {
      return R"({"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
                 "num_local_experts": 8, "num_experts_per_tok": 2})";
    }
    if (model_type == "ministral3") {
      return R"({"max_position_embeddings": 262144, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "head_dim": 128})";
    }
    return R"({"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096})";
  }

  void describe(const ConfigFields& fields, ModelConfig& config) const override {
    const std::string type = text_type(fields, config);
    if (config.nested) describe_wrapper(config);
    const bool by_layer = slides_by_layer(fields, config);
    const std::vector<bool> full = read_full_attention(fields, by_layer ? "sliding_attention" : "");
    config.mlx_lm_ignores_rope_scaling = type == "mixtral";
    Attention::Options attention = read_attention(fields, config);
    attention.qkv_bias = attention.output_bias = false;
    const int window = config.as_mlx_lm && !by_layer ? 0 : read_window(fields, config);
    if (type == "ministral3") {
      const RopeConfig rope(fields);
      const Json* growth = rope.settings().find(kGrowth);
      attention.query_growth = growth && *growth == 0 ? 0 : static_cast<float>(rope.settings().positive(kGrowth));
      attention.growth_period = rope.settings().size("original_max_position_embeddings", kMaxPositions);
    }
    for (Layer& layer : config.layers) {
      attention.shape.window = by_layer && full[layer.index] ? 0 : window;
      add_mixer<Attention>(layer, config, "self_attn", attention);
      type == "mixtral" ? add_experts(fields, config, layer)
                        : add_feed_forward<Mlp>(layer, config, "mlp", read_mlp(fields));
    }
  }

  void write_mlx_config(const ConfigFields& fields, const ModelConfig& config, Json& json) const override {
    const std::string type = text_type(fields, config);
    Json& text = text_fields(json);
    fields.add_defaults(text);
    spell_out_sizes(fields, config, text);
    if (type == "ministral3") {
      text["rope_parameters"] = RopeConfig(fields).parameters();
      text.erase("rope_scaling");
    } else {
      write_flat_rope(fields, text);
    }
    // mlx-lm runs Mistral as Llama, which reads these.
    for (const char* key : {"attention_bias", "mlp_bias"}) text.erase(key);
    text["model_type"] = type;
    json["tie_word_embeddings"] = config.tied_embeddings;
  }

  void check(const ConfigFields& fields, const ModelConfig& config, const Json&,
             LoaderFindings& findings) const override {
    const std::string type = text_type(fields, config);
    if (type == "ministral3") {
      findings.require(
          fields.object("rope_parameters").given("rope_theta") && fields.object("rope_parameters").given(kGrowth),
          "config.json lacks rope_theta or llama_4_scaling_beta in rope_parameters, where mlx-lm needs them");
      check_keys(fields, {"tie_word_embeddings"}, findings);
      RopeConfig(fields).check(findings);
    } else {
      check_flat_config(fields, findings, type == "mixtral" ? 1e6 : 1e4);
    }
    if (type == "mixtral") check_plain_head_dim(fields, config, findings);
    if (config.model_type == "ministral3") note_unknown_to_swift(config, findings);
    findings.require(
        !config.tied_embeddings || fields.flag("tie_word_embeddings", false),
        "config.json: text_config lacks tie_word_embeddings, so loaders look for a head that is not there");
    if (!slides_by_layer(fields, config)) return note_ignored_window(fields, config, findings);
    const std::vector<bool> full = read_full_attention(fields, "sliding_attention");
    findings.require(std::count(full.begin(), full.end(), true) > 0,
                     "mlx-lm's llama fails if layer_types has no full_attention");
  }

 private:
  static constexpr const char* kGrowth = "llama_4_scaling_beta";

  // As the first Ministral does. Both libraries then give the window only to the layers that are named.
  static bool slides_by_layer(const ConfigFields& fields, const ModelConfig& config) {
    return config.model_type == "mistral" && fields.given("layer_types");
  }

  static std::string text_type(const ConfigFields& fields, const ModelConfig& config) {
    if (config.nested != (config.model_type == "mistral3")) {
      fields.refuse("text_config", "an object if the model_type is mistral3, and absent otherwise");
    }
    if (!config.nested) return config.model_type;
    std::string type = fields.text("model_type", "mistral");
    if (type != "mistral" && type != "ministral3") fields.refuse("model_type", "mistral or ministral3 in text_config");
    return type;
  }

  // mlx-vlm adds "vision_model.".
  static void describe_wrapper(ModelConfig& config) {
    config.mlx_prefixes = config.source_prefixes = {"language_model.model.", "language_model."};
    config.loader_drops_prefix = true;
    config.vision = {{{"vision_tower.vision_model.", "vision_tower.vision_model."},
                      {"vision_tower.", "vision_tower.vision_model."},
                      {"multi_modal_projector.", "multi_modal_projector."}},
                     "patch_conv.weight"};
  }

  // The published names come first, then those that transformers 5 has in memory.
  static void add_experts(const ConfigFields& fields, const ModelConfig& config, Layer& layer) {
    MixtureOfExperts::Options experts = read_experts(fields, "intermediate_size");
    experts.renormalize = true;
    add_w_sources(experts);
    add_feed_forward<MixtureOfExperts>(layer, config, "block_sparse_moe", experts);
    add_mlp_sources(layer);
    TensorInfo& router = layer.tensor("block_sparse_moe.gate");
    router.mlx_lm_protects = false;
  }
};

}  // namespace

std::unique_ptr<Family> mistral_family() { return std::make_unique<Mistral>(); }

}  // namespace bitsmith
