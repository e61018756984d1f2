#include <algorithm>
#include <nlohmann/json.hpp>

#include "blocks/delta_net.h"
#include "families/qwen_parts.h"

namespace bitsmith {

namespace {

// The forerunner of Qwen3.5's MoE, with the DeltaNet's input projections fused and no wrapper around the text model.
class Qwen3Next : public Family {
 public:
  std::vector<std::string_view> model_types() const override { return {"qwen3_next"}; }

  std::string_view defaults(std::string_view) const override {
    return R"({"max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25, "num_key_value_heads": 2,
               "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
               "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4, "intermediate_size": 5632, "num_experts": 512,
               "num_experts_per_tok": 10, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
               "norm_topk_prob": true, "decoder_sparse_step": 1})";
  }

  void describe(const ConfigFields& fields, ModelConfig& config) const override {
    config.norm.gain = Gain::kMinusOneInSource;
    const Attention::Options attention = read_gated_attention(fields, config);
    const std::vector<bool> full = read_hybrid_layers(fields);
    const std::vector<int> dense_layers = fields.indices("mlp_only_layers");
    for (Layer& layer : config.layers) {
      if (full[layer.index]) {
        add_mixer<Attention>(layer, config, "self_attn", attention);
      } else {
        add_mixer<GatedDeltaNet>(layer, config, "linear_attn", {read_delta_net(fields, config), true});
      }
      if ((layer.index + 1) % fields.size("decoder_sparse_step", kMaxLayers + 1) == 0 &&
          std::ranges::count(dense_layers, layer.index) == 0) {
        add_feed_forward<MixtureOfExperts>(layer, config, "mlp", experts(fields));
      } else {
        add_feed_forward<Mlp>(layer, config, "mlp", read_mlp(fields));
      }
    }
  }

  void write_mlx_config(const ConfigFields& fields, const ModelConfig& config, Json& json) const override {
    fields.add_defaults(json);
    Family::write_mlx_config(fields, config, json);
    json["partial_rotary_factor"] = RopeConfig(fields).fraction();
    json["full_attention_interval"] = require_period(read_hybrid_layers(fields));
    json["num_experts"] = experts(fields).experts;
    json["mlp_only_layers"] = fields.indices("mlp_only_layers");
  }

  void check(const ConfigFields& fields, const ModelConfig& config, const Json&,
             LoaderFindings& findings) const override {
    check_flat_config(fields, findings);
    check_keys(fields, {"partial_rotary_factor", "norm_topk_prob", "num_experts", "mlp_only_layers"}, findings);
    check_hybrid_interval(fields, config, findings);
  }

 private:
  static MixtureOfExperts::Options experts(const ConfigFields& fields) {
    MixtureOfExperts::Options options = read_experts(fields, "moe_intermediate_size");
    options.shared_width = fields.size("shared_expert_intermediate_size", kMaxWidth);
    options.renormalize = fields.flag("norm_topk_prob", true);
    add_numbered_sources(options);
    add_fused_sources(options);
    return options;
  }
};

}  // namespace

std::unique_ptr<Family> qwen3_next_family() { return std::make_unique<Qwen3Next>(); }

}  // namespace bitsmith
