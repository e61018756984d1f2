#include <cmath>
#include <nlohmann/json.hpp>

#include "base/scalar.h"
#include "families/decoder.h"

namespace bitsmith {

namespace {

// Sliding-window layers between full ones, each kind with its own rotary. A norm stands before and after each block.
class Gemma3 : public Family {
 public:
  std::vector<std::string_view> model_types() const override { return {"gemma3", "gemma3_text"}; }

  // The published configs with a vision tower leave most of these out.
  std::string_view defaults(std::string_view) const override {
    return R"({"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
               "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072,
               "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6,
               "rope_theta": 1e6, "rope_local_base_freq": 1e4, "tie_word_embeddings": true})";
  }

  void describe(const ConfigFields& fields, ModelConfig& config) const override {
    refuse_what_mlx_lacks(fields);
    config.model_type = config.nested ? "gemma3" : "gemma3_text";
    config.norm.gain = Gain::kMinusOneEverywhere;
    config.embedding_scale = std::sqrt(static_cast<float>(config.hidden));
    // mlx-lm rounds it to bfloat16 whatever the model's type.
    if (config.as_mlx_lm) config.embedding_scale = bf16_to_float(float_to_bf16(config.embedding_scale));
    if (config.nested) {
      config.mlx_prefixes = config.source_prefixes = {"language_model.model.", "language_model."};
      config.vision = vision_tower();
      config.loader_drops_prefix = true;
    }
    config.repeats_embedding = true;

    Attention::Options full{read_attention_shape(fields, config)};
    full.shape.scale = static_cast<float>(1 / std::sqrt(fields.positive("query_pre_attn_scalar")));
    full.qk_norm = config.norm;
    full.qkv_bias = full.output_bias = fields.flag("attention_bias", false);
    Attention::Options sliding = full;
    full.rotary = full_rope(fields).rotary(full.shape.head_dim);
    sliding.rotary = sliding_rope(fields).rotary(full.shape.head_dim);
    sliding.shape.window = fields.size("sliding_window", kMaxPositions);
    config.max_positions = full_rope(fields).context();
    const Mlp::Options mlp{fields.size("intermediate_size", kMaxWidth), Nonlinearity::kGeluTanh};

    const std::vector<bool> is_full = full_attention(fields);
    for (Layer& layer : config.layers) {
      layer.add({layer.norm("input_layernorm", config.norm),
                 layer.block<Attention>("self_attn", is_full[layer.index] ? full : sliding),
                 layer.norm("post_attention_layernorm", config.norm)});
      layer.add({layer.norm("pre_feedforward_layernorm", config.norm), layer.block<Mlp>("mlp", mlp),
                 layer.norm("post_feedforward_layernorm", config.norm)});
    }
    config.gguf = {"gemma3", full.shape, full_rope(fields).base()};
    config.gguf.drops_spare_rows = true;
    config.gguf.settings["attention.sliding_window"] = sliding.shape.window;
    config.gguf.modules["post_attention_layernorm"] = {"post_attention_norm"};
    config.gguf.modules["pre_feedforward_layernorm"] = {"ffn_norm"};
    config.gguf.modules["post_feedforward_layernorm"] = {"post_ffw_norm"};
  }

  void write_mlx_config(const ConfigFields& fields, const ModelConfig& config, Json& json) const override {
    Json& text = text_fields(json);
    spell_out_sizes(fields, config, text);
    for (const char* key : kSizes) text[key] = *fields.find(key);
    text["model_type"] = "gemma3_text";
    text["sliding_window_pattern"] = require_period(full_attention(fields));
    // The second name is mlx-vlm's.
    for (const char* key : {"rope_theta", "rope_global_base_freq"}) text[key] = full_rope(fields).base();
    text["rope_local_base_freq"] = sliding_rope(fields).base();
    text["rope_scaling"] = full_rope(fields).scaling();
    if (json.contains("mm_tokens_per_image")) text["mm_tokens_per_image"] = Json(json["mm_tokens_per_image"]);
    json["model_type"] = config.model_type;
    json["tie_word_embeddings"] = config.tied_embeddings;
    json["vocab_size"] = config.vocab;
  }

  void check(const ConfigFields& fields, const ModelConfig& config, const Json& json,
             LoaderFindings& findings) const override {
    findings.require(pattern(fields) == full_attention_period(full_attention(fields)),
                     "config.json: sliding_window_pattern disagrees with layer_types, and loaders go by the pattern");
    findings.require(pattern(fields) <= config.layer_count(),
                     "mlx-lm's Gemma 3 fails without a layer of full attention");
    findings.require(fields.positive("rope_theta") == full_rope(fields).base() &&
                         fields.positive("rope_local_base_freq") == sliding_rope(fields).base() &&
                         (full_rope(fields).type() == "default" || fields.given("rope_scaling")),
                     "config.json has its rotary settings only in rope_parameters, which loaders ignore; add "
                     "rope_theta, rope_local_base_freq and rope_scaling");
    findings.require(sliding_rope(fields).type() == "default",
                     "mlx-lm's Gemma 3 never scales the rotary of sliding layers, so it computes other logits");
    findings.require(fields.given("sliding_window"), "config.json has no sliding_window, so mlx-lm takes 512; add it");
    findings.require(!config.nested || json.value("vocab_size", Json(262'208)) == config.vocab,
                     "config.json has no top-level vocab_size, so mlx-lm takes 262,208; add it");
    findings.require(!fields.flag("attention_bias", false),
                     "mlx-lm's Gemma 3 has no attention biases, so it refuses this model");
    full_rope(fields).check(findings);
    findings.note_if(
        !config.tied_embeddings,
        "mlx-vlm's Gemma 3, which LM Studio uses, puts the embedding in the place of this model's own head, so it "
        "refuses the model or computes other logits");
    findings.note_if(
        full_rope(fields).type() != "default",
        "mlx-vlm 0.6.12, which LM Studio has pinned, ignores Gemma 3's rotary scaling and computes other logits; "
        "0.8.6 applies it");
    findings.note_if(
        config.nested && has_mixed_quantization(json),
        "mlx-swift-lm's vision loader gives all of Gemma 3 one width, so it refuses a mixed build; its text loader "
        "takes one");
  }

 private:
  static constexpr const char* kSizes[] = {"vocab_size",           "hidden_size",         "intermediate_size",
                                           "num_hidden_layers",    "num_attention_heads", "sliding_window",
                                           "query_pre_attn_scalar"};

  static void refuse_what_mlx_lacks(const ConfigFields& fields) {
    fields.require_text("hidden_activation", "gelu_pytorch_tanh");
    // attn_logit_softcapping passes: neither library applies it to this family.
    if (fields.given("final_logit_softcapping")) fields.refuse("final_logit_softcapping", "null for this model_type");
    fields.require_flag("use_bidirectional_attention", false);
  }

  static int pattern(const ConfigFields& fields) { return fields.size("sliding_window_pattern", kMaxLayers + 1); }

  static std::vector<bool> full_attention(const ConfigFields& fields) {
    return read_full_attention(fields, "sliding_attention", pattern(fields));
  }

  static RopeConfig full_rope(const ConfigFields& fields) {
    return {fields, fields.object("rope_parameters").object("full_attention"), fields.object("rope_scaling"),
            "rope_theta"};
  }

  static RopeConfig sliding_rope(const ConfigFields& fields) {
    const ConfigFields parameters = fields.object("rope_parameters").object("sliding_attention");
    return {fields, parameters, parameters, "rope_local_base_freq"};
  }

  // transformers 5 leaves out "vision_model.".
  static VisionTower vision_tower() {
    return {{{"vision_tower.vision_model.", "vision_tower.vision_model."},
             {"vision_tower.", "vision_tower.vision_model."},
             {"multi_modal_projector.", "multi_modal_projector."}},
            "patch_embedding.weight",
            true};
  }
};

}  // namespace

std::unique_ptr<Family> gemma3_family() { return std::make_unique<Gemma3>(); }

}  // namespace bitsmith
