#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "families/decoder.h"

namespace bitsmith {

namespace {

// Phi-3 and Phi-4: Llama with its input projections fused, and LongRoPE.
class Phi3 : public Family {
 public:
  std::vector<std::string_view> model_types() const override { return {"phi3"}; }

  std::string_view defaults(std::string_view) const override {
    return R"({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5})";
  }

  void describe(const ConfigFields& fields, ModelConfig& config) const override {
    read_full_attention(fields);
    Attention::Options attention{read_attention_shape(fields, config)};
    attention.projections = Attention::Projections::kFused;
    attention.rotary = RopeConfig(fields).unscaled(attention.shape.head_dim, true);
    if (is_long(fields)) apply_long_rope(fields, config, attention.rotary);
    attention.shape.window = config.as_mlx_lm ? 0 : read_window(fields, config);
    Mlp::Options mlp = read_mlp(fields);
    mlp.gate = "gate_up_proj";
    mlp.up.clear();
    for (Layer& layer : config.layers) {
      add_mixer<Attention>(layer, config, "self_attn", attention);
      add_feed_forward<Mlp>(layer, config, "mlp", mlp);
    }
  }

  void write_mlx_config(const ConfigFields& fields, const ModelConfig& config, Json& json) const override {
    fields.add_defaults(json);
    spell_out_sizes(fields, config, json);
    const RopeConfig rope(fields);
    json["rope_theta"] = rope.base();
    json["partial_rotary_factor"] = rope.fraction();
    json["rope_scaling"] = nullptr;
    if (!is_long(fields)) return;
    json[kOriginal] = original_positions(fields);
    json["rope_scaling"] = {{"type", "longrope"},
                            {"short_factor", *rope.settings().find("short_factor")},
                            {"long_factor", *rope.settings().find("long_factor")}};
  }

  void check(const ConfigFields& fields, const ModelConfig& config, const Json&,
             LoaderFindings& findings) const override {
    const RopeConfig rope(fields);
    findings.require(
        fields.positive("rope_theta", 1e4) == rope.base() &&
            fields.positive("partial_rotary_factor", 1) == rope.fraction() &&
            is_long(fields) == fields.object("rope_scaling").given("type"),
        "config.json has its rotary settings only in rope_parameters, which loaders ignore; add rope_theta, "
        "partial_rotary_factor and rope_scaling");
    check_plain_head_dim(fields, config, findings);
    note_ignored_window(fields, config, findings);
    if (is_long(fields) && *rope.settings().find("short_factor") != *rope.settings().find("long_factor")) {
      findings.notes.push_back(
          fmt::format("mlx-lm always takes LongRoPE's long factors, and transformers takes the short ones "
                      "up to {} tokens, so there a build computes other logits before any rounding",
                      original_positions(fields)));
    }
  }

 private:
  static constexpr const char* kOriginal = "original_max_position_embeddings";

  // Early releases called LongRoPE "su" or "yarn".
  static bool is_long(const ConfigFields& fields) {
    const RopeConfig rope(fields);
    const char* key = rope.settings().given("rope_type") ? "rope_type" : "type";
    const std::string type = rope.settings().text(key, "default");
    if (type != "default" && type != "longrope" && type != "su" && type != "yarn") {
      rope.settings().refuse(key, "default or longrope for this model_type");
    }
    return type != "default";
  }

  static int original_positions(const ConfigFields& fields) { return fields.size(kOriginal, kMaxPositions, {}, 2); }

  // transformers changes to the long factors, for all positions at once, when a sequence passes the original length.
  // No cache can follow that, so a source ends there.
  static void apply_long_rope(const ConfigFields& fields, ModelConfig& config, Rotary& rotary) {
    const RopeConfig rope(fields);
    const ConfigFields& settings = rope.settings();
    const auto is_factor = [](const Json& each) { return each.is_number() && each >= 1e-6 && each <= 1e6; };
    for (const char* key : {"short_factor", "long_factor"}) {
      const Json* list = settings.find(key);
      if (!list || !list->is_array() || list->size() != rotary.frequencies.size() ||
          !std::all_of(list->begin(), list->end(), is_factor)) {
        settings.refuse(key, fmt::format("a list of {} positive numbers", rotary.frequencies.size()));
      }
    }
    const Json& factors = *settings.find(config.as_mlx_lm ? "long_factor" : "short_factor");
    for (size_t i = 0; i < factors.size(); ++i) rotary.frequencies[i] /= factors[i].get<float>();
    const int original = original_positions(fields);
    const double growth = static_cast<double>(config.max_positions) / original;
    const double magnitude = std::sqrt(1 + std::log(std::max(growth, 1.0)) / std::log(original));
    // mlx-lm reads neither.
    if (std::abs(settings.positive("factor", growth) - growth) > 1e-4) {
      settings.refuse("factor", "absent, or the ratio of the two lengths");
    }
    if (std::abs(settings.positive("attention_factor", magnitude) - magnitude) > 1e-4) {
      settings.refuse("attention_factor", "absent");
    }
    rotary.magnitude = static_cast<float>(magnitude);
    if (factors != *settings.find("long_factor"))
      config.max_positions = std::min<int64_t>(config.max_positions, original);
  }
};

}  // namespace

std::unique_ptr<Family> phi3_family() { return std::make_unique<Phi3>(); }

}  // namespace bitsmith
