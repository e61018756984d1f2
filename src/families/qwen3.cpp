#include <algorithm>
#include <nlohmann/json.hpp>

#include "families/decoder.h"

namespace bitsmith {

namespace {

// Llama, with norms on the queries and keys. In qwen3_moe, some or all layers have experts.
class Qwen3 : public Family {
 public:
  std::vector<std::string_view> model_types() const override { return {"qwen3", "qwen3_moe"}; }

  std::string_view defaults(std::string_view model_type) const override {
    if (model_type == "qwen3_moe") {
      return R"({"max_position_embeddings": 32768, "num_key_value_heads": 4, "decoder_sparse_step": 1})";
    }
    return R"({"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128, "max_window_layers": 28})";
  }

  void describe(const ConfigFields& fields, ModelConfig& config) const override {
    config.mlx_lm_ignores_rope_scaling = sparse(config);
    Attention::Options attention = read_attention(fields, config);
    attention.qk_norm = config.norm;
    require_no_window(fields, config, sparse(config) ? 0 : fields.size("max_window_layers", kMaxPositions, {}, 0));
    const std::vector<int> dense_layers = fields.indices("mlp_only_layers");
    for (Layer& layer : config.layers) {
      add_mixer<Attention>(layer, config, "self_attn", attention);
      if (sparse(config) && (layer.index + 1) % fields.size("decoder_sparse_step", kMaxLayers + 1) == 0 &&
          std::ranges::count(dense_layers, layer.index) == 0) {
        add_feed_forward<MixtureOfExperts>(layer, config, "mlp", experts(fields));
      } else {
        add_feed_forward<Mlp>(layer, config, "mlp", read_mlp(fields));
      }
    }
    config.gguf = {sparse(config) ? "qwen3moe" : "qwen3", attention.shape, RopeConfig(fields).base()};
  }

  void write_mlx_config(const ConfigFields& fields, const ModelConfig& config, Json& json) const override {
    spell_out_sizes(fields, config, json);
    if (sparse(config)) {
      const MixtureOfExperts::Options options = experts(fields);
      json["num_experts"] = options.experts;
      json["norm_topk_prob"] = options.renormalize;
      if (!fields.given("decoder_sparse_step")) json["decoder_sparse_step"] = 1;
      if (!fields.given("mlp_only_layers")) json["mlp_only_layers"] = Json::array();
      if (!fields.given("intermediate_size")) json["intermediate_size"] = options.width;
    }
    write_flat_rope(fields, json);
  }

  void check(const ConfigFields& fields, const ModelConfig& config, const Json&,
             LoaderFindings& findings) const override {
    check_flat_config(fields, findings);
    findings.require(!fields.flag("attention_bias", false),
                     "mlx-lm's Qwen3 has no attention biases, so it refuses this model");
    if (!sparse(config)) return;
    findings.require(fields.given("num_experts"),
                     "config.json has no num_experts, and loaders do not read num_local_experts; add it");
  }

 private:
  static bool sparse(const ModelConfig& config) { return config.model_type == "qwen3_moe"; }

  static MixtureOfExperts::Options experts(const ConfigFields& fields) {
    MixtureOfExperts::Options options = read_experts(fields, "moe_intermediate_size");
    options.renormalize = fields.flag("norm_topk_prob", false);
    add_numbered_sources(options);
    add_fused_sources(options);
    return options;
  }
};

}  // namespace

std::unique_ptr<Family> qwen3_family() { return std::make_unique<Qwen3>(); }

}  // namespace bitsmith
