#include <nlohmann/json.hpp>

#include "families/decoder.h"

namespace bitsmith {

namespace {

// Sliding layers with a rotary between full ones without. A norm stands before and after each block, and attention
// has a gate.
class MuseGlimmer : public Family {
 public:
  std::vector<std::string_view> model_types() const override { return {"muse_glimmer"}; }

  std::string_view defaults(std::string_view) const override {
    return R"({"vocab_size": 202048, "hidden_size": 6656, "intermediate_size": 19968, "num_hidden_layers": 52,
               "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 131072,
               "rms_norm_eps": 1e-5, "post_norm_eps": 1e-8, "sliding_window": 2048, "final_logit_softcapping": 20.0,
               "qk_scale_factor": 3.87, "output_multiplier": 0.19611613513818404})";
  }

  void describe(const ConfigFields& fields, ModelConfig& config) const override {
    fields.require_text("hidden_activation", "silu");
    fields.require_flag("attention_bias", false);
    config.mlx_prefixes = {"language_model.model.", "language_model."};
    if (config.nested) config.source_prefixes.body = "model.language_model.";
    config.loader_drops_prefix = true;
    config.vision = {{{"vision_tower.", "vision_tower."},
                      {"vision_adapter.", "vision_adapter."},
                      {"vision_projection.", "vision_projection."}},
                     ""};
    config.embedding_norm = Norm::without_gain(config.hidden, config.norm.epsilon);
    config.logit_scale = static_cast<float>(fields.positive("output_multiplier"));
    config.logit_cap = static_cast<float>(fields.positive("final_logit_softcapping"));
    config.mlx_lm_ignores_rope_scaling = true;

    Attention::Options usual = read_attention(fields, config);
    usual.shape.scale *= static_cast<float>(fields.positive("qk_scale_factor"));
    usual.qk_norm = config.norm;
    usual.norms_have_gains = false;
    usual.gate_projection = true;
    const Mlp::Options mlp{fields.size("intermediate_size", kMaxWidth)};
    const NormOptions before{config.norm.epsilon, Gain::kMinusOneEverywhere};
    const NormOptions after{static_cast<float>(fields.positive("post_norm_eps")), Gain::kMinusOneEverywhere};
    const std::vector<bool> full = full_attention(fields), turns = has_rotary(fields);
    for (Layer& layer : config.layers) {
      Attention::Options attention = usual;
      if (!full[layer.index]) attention.shape.window = fields.size("sliding_window", kMaxPositions);
      if (!turns[layer.index]) attention.rotary = {};
      layer.add({layer.norm("input_layernorm", before), layer.block<Attention>("self_attn", attention),
                 layer.norm("post_attention_layernorm", after)});
      layer.add({layer.norm("pre_feedforward_layernorm", before), layer.block<Mlp>("mlp", mlp),
                 layer.norm("post_feedforward_layernorm", after)});
    }
  }

  void write_mlx_config(const ConfigFields& fields, const ModelConfig& config, Json& json) const override {
    Json& text = text_fields(json);
    fields.add_defaults(text);
    spell_out_sizes(fields, config, text);
    const RopeConfig rope(fields);
    text["rope_parameters"] = rope.parameters();
    text["layer_types"] = layer_types(full_attention(fields), "sliding_attention");
    Json& bases = text["layer_rope_theta"] = Json::array();
    for (const bool turns : has_rotary(fields)) bases.push_back(turns ? rope.base() : 0);
    json["tie_word_embeddings"] = config.tied_embeddings;
  }

  void check(const ConfigFields& fields, const ModelConfig&, const Json&, LoaderFindings& findings) const override {
    check_keys(fields, {"layer_types", "layer_rope_theta", "rope_parameters"}, findings);
  }

 private:
  // The last layer, and every fourth before it.
  static std::vector<bool> every_fourth(const ConfigFields& fields) {
    std::vector<bool> chosen(fields.size("num_hidden_layers", kMaxLayers));
    for (size_t i = 0; i < chosen.size(); ++i) chosen[i] = (chosen.size() - 1 - i) % 4 == 0;
    return chosen;
  }

  static std::vector<bool> full_attention(const ConfigFields& fields) {
    return fields.given("layer_types") ? read_full_attention(fields, "sliding_attention") : every_fourth(fields);
  }

  // Both libraries ask only whether a layer's base is 0.
  static std::vector<bool> has_rotary(const ConfigFields& fields) {
    std::vector<bool> turns = every_fourth(fields);
    turns.flip();
    const Json* bases = fields.find("layer_rope_theta");
    for (size_t i = 0; bases != nullptr && i < turns.size(); ++i) {
      if (!bases->is_array() || bases->size() != turns.size() || !(*bases)[i].is_number()) {
        fields.refuse("layer_rope_theta", "a number for each of num_hidden_layers");
      }
      turns[i] = (*bases)[i] != 0;
    }
    return turns;
  }
};

}  // namespace

std::unique_ptr<Family> muse_glimmer_family() { return std::make_unique<MuseGlimmer>(); }

}  // namespace bitsmith
