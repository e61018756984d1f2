#include <algorithm>
#include <nlohmann/json.hpp>

#include "families/decoder.h"

namespace bitsmith {

namespace {

// A norm after each block and none before. Most layers slide, and only the others scale their rotary.
class Olmo3 : public Family {
 public:
  std::vector<std::string_view> model_types() const override { return {"olmo3"}; }

  // transformers gives a flat rope_theta to the full layers alone, and this default to the sliding ones.
  std::string_view defaults(std::string_view) const override {
    return R"({"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "sliding_window": 4096, "rope_theta": 5e5,
               "default_theta": 5e5})";
  }

  void describe(const ConfigFields& fields, ModelConfig& config) const override {
    Attention::Options full{read_attention_shape(fields, config)};
    full.qk_norm = config.norm;
    full.norms_span_heads = true;
    full.qkv_bias = full.output_bias = fields.flag("attention_bias", false);
    Attention::Options sliding = full;
    full.rotary = full_rope(fields).rotary(full.shape.head_dim);
    sliding.rotary = config.as_mlx_lm || has_one_rope(fields) ? full_rope(fields).unscaled(full.shape.head_dim)
                                                              : sliding_rope(fields).rotary(full.shape.head_dim);
    sliding.shape.window = fields.size("sliding_window", kMaxPositions);
    config.max_positions = full_rope(fields).context();
    const std::vector<bool> is_full = full_attention(fields);
    for (Layer& layer : config.layers) {
      layer.add({{},
                 layer.block<Attention>("self_attn", is_full[layer.index] ? full : sliding),
                 layer.norm("post_attention_layernorm", config.norm)});
      layer.add({{}, layer.block<Mlp>("mlp", read_mlp(fields)), layer.norm("post_feedforward_layernorm", config.norm)});
    }
  }

  void write_mlx_config(const ConfigFields& fields, const ModelConfig& config, Json& json) const override {
    spell_out_sizes(fields, config, json);
    json["sliding_window"] = fields.size("sliding_window", kMaxPositions);
    if (has_one_rope(fields)) json.erase("rope_parameters");  // transformers now fails on it
    json["rope_theta"] = full_rope(fields).base();
    json["rope_scaling"] = full_rope(fields).scaling();
  }

  void check(const ConfigFields& fields, const ModelConfig& config, const Json&,
             LoaderFindings& findings) const override {
    const RopeConfig full = full_rope(fields), sliding = sliding_rope(fields);
    findings.require(
        fields.given("rope_theta") && fields.positive("rope_theta") == full.base() &&
            (full.type() == "default" || fields.given("rope_scaling")),
        "config.json has its rotary settings only in rope_parameters, which loaders ignore; add rope_theta "
        "and rope_scaling");
    full.check(findings);
    const std::vector<bool> kinds = full_attention(fields);
    const int64_t count = std::count(kinds.begin(), kinds.end(), true);
    findings.require(count > 0 && count < config.layer_count(), "mlx-lm's olmo3 fails without both kinds of attention");
    findings.note_if(!has_one_rope(fields) && (sliding.base() != full.base() || sliding.type() != "default"),
                     "mlx-lm gives the sliding layers the full layers' rotary base, unscaled, so a build "
                     "computes other logits than transformers does");
  }

 private:
  static std::vector<bool> full_attention(const ConfigFields& fields) {
    return read_full_attention(fields, "sliding_attention", 4);
  }

  // One flat rope_parameters is the full layers', and gives the sliding ones its base.
  static bool has_one_rope(const ConfigFields& fields) {
    const ConfigFields all = fields.object("rope_parameters");
    return !all.given("full_attention") && (all.given("rope_type") || all.given("rope_theta"));
  }

  static RopeConfig full_rope(const ConfigFields& fields) {
    const ConfigFields all = fields.object("rope_parameters");
    return {fields, has_one_rope(fields) ? all : all.object("full_attention"), fields.object("rope_scaling"),
            "rope_theta"};
  }

  static RopeConfig sliding_rope(const ConfigFields& fields) {
    const ConfigFields parameters = fields.object("rope_parameters").object("sliding_attention");
    return {fields, parameters, parameters, "default_theta"};
  }
};

}  // namespace

std::unique_ptr<Family> olmo3_family() { return std::make_unique<Olmo3>(); }

}  // namespace bitsmith
