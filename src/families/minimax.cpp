#include <nlohmann/json.hpp>

#include "families/decoder.h"

namespace bitsmith {

namespace {

// Mixtral with a sigmoid router, a partial rotary, and norms on the queries and keys that span all heads.
class MiniMax : public Family {
 public:
  std::vector<std::string_view> model_types() const override { return {"minimax_m2"}; }

  std::string_view defaults(std::string_view) const override {
    return R"({"max_position_embeddings": 196608, "num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5e6,
               "intermediate_size": 1536, "num_local_experts": 256, "num_experts_per_tok": 8})";
  }

  void describe(const ConfigFields& fields, ModelConfig& config) const override {
    fields.require_text("scoring_func", "sigmoid");
    fields.require_flag("use_qk_norm", true);
    fields.require_flag("attention_bias", false);
    config.mlx_lm_ignores_rope_scaling = true;
    const Json with_fraction = with_rotary_fraction(fields, config);
    Attention::Options attention = read_attention({with_fraction, "config.json", defaults({})}, config, true);
    attention.qk_norm = config.norm;
    attention.norms_span_heads = true;
    MixtureOfExperts::Options experts = read_experts(fields, "intermediate_size");
    experts.renormalize = true;
    experts.sigmoid = {.choice_bias = "e_score_correction_bias"};
    add_w_sources(experts);
    for (Layer& layer : config.layers) {
      add_mixer<Attention>(layer, config, "self_attn", attention);
      add_feed_forward<MixtureOfExperts>(layer, config, "block_sparse_moe", experts);
      add_mlp_sources(layer);
      layer.tensor("block_sparse_moe.e_score_correction_bias").sources = {{"block_sparse_moe.e_score_correction_bias"},
                                                                          {"mlp.e_score_correction_bias"}};
    }
  }

  void write_mlx_config(const ConfigFields& fields, const ModelConfig& config, Json& json) const override {
    fields.add_defaults(json);
    Family::write_mlx_config(fields, config, json);
    json["rotary_dim"] = rotary_dim(fields, config);
    json["num_local_experts"] = config.experts;
    // mlx-lm needs the key, and never reads it.
    if (!fields.given("shared_intermediate_size")) json["shared_intermediate_size"] = 0;
  }

  void check(const ConfigFields& fields, const ModelConfig& config, const Json&,
             LoaderFindings& findings) const override {
    check_flat_config(fields, findings);
    note_unknown_to_swift(config, findings);
    check_keys(fields, {"rotary_dim", "num_local_experts", "shared_intermediate_size"}, findings);
    findings.require(fields.size("rotary_dim", kMaxHeadDim, rotary_dim(fields, config)) == rotary_dim(fields, config),
                     "config.json: rotary_dim disagrees with partial_rotary_factor, and mlx-lm goes by the first");
  }

 private:
  // transformers turns rotary_dim into the usual key, unless that is there.
  static Json with_rotary_fraction(const ConfigFields& fields, const ModelConfig& config) {
    Json json = fields.json();
    const int head_dim = read_attention_shape(fields, config).head_dim;
    if (!fields.given("partial_rotary_factor")) {
      json["partial_rotary_factor"] = static_cast<double>(fields.size("rotary_dim", head_dim, head_dim)) / head_dim;
    }
    return json;
  }

  static int rotary_dim(const ConfigFields& fields, const ModelConfig& config) {
    const Json json = with_rotary_fraction(fields, config);
    return static_cast<int>(RopeConfig({json, "config.json"}).fraction() *
                            read_attention_shape(fields, config).head_dim);
  }
};

}  // namespace

std::unique_ptr<Family> minimax_family() { return std::make_unique<MiniMax>(); }

}  // namespace bitsmith
