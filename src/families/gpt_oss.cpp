#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "families/decoder.h"

namespace bitsmith {

namespace {

// Sliding and full attention in turn, with sinks, and experts that are published as MXFP4. Every matrix has a bias.
class GptOss : public Family {
 public:
  std::vector<std::string_view> model_types() const override { return {"gpt_oss"}; }

  std::string_view defaults(std::string_view) const override {
    return R"({"max_position_embeddings": 131072, "head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128,
               "rms_norm_eps": 1e-5, "rope_theta": 150000, "num_local_experts": 128, "num_experts_per_tok": 4})";
  }

  void describe(const ConfigFields& fields, ModelConfig& config) const override {
    refuse_what_mlx_lacks(fields);
    RopeConfig rope(fields);
    rope.set_truncation(config.as_mlx_lm || rope.settings().flag("truncate", true));
    config.max_positions = rope.context();
    Attention::Options full{read_attention_shape(fields, config)};
    full.rotary = rope.rotary(full.shape.head_dim);
    full.qkv_bias = full.output_bias = full.sinks = true;
    Attention::Options sliding = full;
    sliding.shape.window = fields.size("sliding_window", kMaxPositions);
    const std::vector<bool> is_full = full_attention(fields);
    for (Layer& layer : config.layers) {
      add_mixer<Attention>(layer, config, "self_attn", is_full[layer.index] ? full : sliding);
      add_experts(fields, config, layer);
    }
  }

  void write_mlx_config(const ConfigFields& fields, const ModelConfig& config, Json& json) const override {
    fields.add_defaults(json);
    Family::write_mlx_config(fields, config, json);
    json["layer_types"] = layer_types(full_attention(fields), "sliding_attention");
  }

  void check(const ConfigFields& fields, const ModelConfig& config, const Json&,
             LoaderFindings& findings) const override {
    check_flat_config(fields, findings, 150'000);
    check_untied(config, findings);
    const std::vector<bool> full = full_attention(fields);
    const int64_t count = std::count(full.begin(), full.end(), true);
    findings.require(count > 0 && count < config.layer_count(),
                     "mlx-lm's gpt_oss fails without both kinds of attention");
    if (const RopeConfig rope(fields); rope.type() == "yarn" && !rope.settings().flag("truncate", true)) {
      findings.notes.emplace_back(
          "mlx-lm ignores YaRN's truncate: false, so a build has slightly other rotary frequencies than transformers "
          "uses");
    }
  }

 private:
  static void refuse_what_mlx_lacks(const ConfigFields& fields) {
    fields.require_flag("attention_bias", true);
    if (fields.positive("swiglu_limit", kSwigluLimit) != kSwigluLimit) fields.refuse("swiglu_limit", "7, as in mlx-lm");
    if (std::abs(fields.positive("swiglu_alpha", kSwigluSlope) - kSwigluSlope) > 1e-6) {
      fields.refuse("swiglu_alpha", "1.702, as in mlx-lm");
    }
    if (!fields.json().contains("rope_scaling") && !fields.given("rope_parameters")) {
      fields.refuse("rope_parameters", "given, since transformers and mlx-lm have different defaults");
    }
  }

  static std::vector<bool> full_attention(const ConfigFields& fields) {
    return read_full_attention(fields, "sliding_attention", 2);
  }

  // transformers saves floats, transposed. Gate and up alternate in both forms.
  static void add_experts(const ConfigFields& fields, const ModelConfig& config, Layer& layer) {
    MixtureOfExperts::Options experts = read_experts(fields, "intermediate_size");
    experts.renormalize = experts.bias = true;
    experts.router = "router";
    experts.stack = "experts";
    experts.nonlinearity = Nonlinearity::kClampedSwiglu;
    add_feed_forward<MixtureOfExperts>(layer, config, "mlp", experts);
    const auto set_sources = [&](const std::string& role, const std::string& name, int part, int parts) {
      TensorInfo& matrix = layer.tensor(role);
      matrix.sources = {{name, part, parts, Packing::kAlternateColumns},
                        {name + "_blocks", part, parts, Packing::kAlternateMxfp4}};
      matrix.published_as_mxfp4 = true;
      layer.tensor(role + ".bias").sources = {{name + "_bias", part, parts, Packing::kAlternateColumns}};
    };
    set_sources("mlp.experts.gate_proj", "mlp.experts.gate_up_proj", 0, 2);
    set_sources("mlp.experts.up_proj", "mlp.experts.gate_up_proj", 1, 2);
    set_sources("mlp.experts.down_proj", "mlp.experts.down_proj", 0, 1);
  }
};

}  // namespace

std::unique_ptr<Family> gpt_oss_family() { return std::make_unique<GptOss>(); }

}  // namespace bitsmith
