#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "blocks/delta_net.h"
#include "families/qwen_parts.h"

namespace bitsmith {

namespace {

// Qwen3.5 and 3.6: DeltaNet layers between gated attention layers, and in the MoE a shared expert.
class Qwen35 : public Family {
 public:
  std::vector<std::string_view> model_types() const override {
    return {"qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"};
  }

  std::string_view defaults(std::string_view model_type) const override {
    if (sparse(model_type)) {
      return R"({"max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25, "num_key_value_heads": 2})";
    }
    return R"({"max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25, "num_key_value_heads": 4})";
  }

  void describe(const ConfigFields& fields, ModelConfig& config) const override {
    config.model_type = sparse(config.model_type) ? "qwen3_5_moe" : "qwen3_5";
    config.norm.gain = Gain::kMinusOneInSource;
    use_qwen_vision_names(config);

    fields.require_flag("attn_output_gate", true);
    const Attention::Options attention = read_gated_attention(fields, config);
    const DeltaNet net = read_delta_net(fields, config);
    const std::vector<bool> full = read_hybrid_layers(fields);
    const auto add_branches = [&](Layer& layer, bool attends) {
      if (attends) {
        add_mixer<Attention>(layer, config, "self_attn", attention);
      } else {
        add_mixer<GatedDeltaNet>(layer, config, "linear_attn", {net});
      }
      if (sparse(config.model_type)) {
        add_feed_forward<MixtureOfExperts>(layer, config, "mlp", read_experts_with_shared(fields));
      } else {
        add_feed_forward<Mlp>(layer, config, "mlp", read_mlp(fields));
      }
    };
    for (Layer& layer : config.layers) add_branches(layer, full[layer.index]);
    add_branches(config.mtp.emplace(config.hidden, config.layer_count(), config.norm).layer, true);
    config.gguf = {sparse(config.model_type) ? "qwen35moe" : "qwen35", attention.shape, RopeConfig(fields).base()};
    add_gguf_modules(net, config.gguf);
  }

  void write_mlx_config(const ConfigFields& fields, const ModelConfig& config, Json& json) const override {
    Json text = hybrid_text_config(fields, config);
    if (config.experts > 0) text["norm_topk_prob"] = true;
    text["full_attention_interval"] = require_period(read_hybrid_layers(fields));
    nest_text_config(text, config, json);
  }

  void check(const ConfigFields& fields, const ModelConfig& config, const Json& json,
             LoaderFindings& findings) const override {
    findings.require(json["model_type"] == config.model_type,
                     fmt::format("config.json: loaders do not know this model_type; write {}", config.model_type));
    check_hybrid_interval(fields, config, findings);
    findings.require(fields.object("rope_parameters").given("rope_theta"),
                     "config.json has no rope_parameters.rope_theta, so loaders use a wrong rotary base; add it");
    findings.require(
        !config.tied_embeddings || fields.flag("tie_word_embeddings", false),
        "config.json: text_config lacks tie_word_embeddings, so loaders look for a head that is not there");
    RopeConfig(fields).check(findings);
  }

 private:
  static bool sparse(std::string_view model_type) { return model_type.starts_with("qwen3_5_moe"); }

  // A source groups the value heads by their key head. In GGUF the key heads take turns.
  static void add_gguf_modules(const DeltaNet& net, GgufLayout& layout) {
    const Transposition heads{net.key_heads, net.value_heads / net.key_heads};
    const Transposition values{heads.outer, heads.inner, net.value_dim};
    const Transposition channels{heads.outer, heads.inner, net.value_dim, 2 * int64_t{net.key_heads} * net.key_dim};
    layout.modules["post_attention_layernorm"] = {"post_attention_norm"};
    layout.modules["linear_attn.in_proj_qkv"] = {"attn_qkv", channels};
    layout.modules["linear_attn.in_proj_z"] = {"attn_gate", values};
    layout.modules["linear_attn.in_proj_a"] = {"ssm_alpha", heads};
    layout.modules["linear_attn.in_proj_b"] = {"ssm_beta", heads};
    layout.modules["linear_attn.out_proj"] = {.name = "ssm_out", .inputs = values};
    layout.modules["linear_attn.conv1d"] = {"ssm_conv1d", channels};
    layout.modules["linear_attn.A_log"] = {.name = "ssm_a", .outputs = heads, .negative_exp = true};
    layout.modules["linear_attn.dt_bias"] = {"ssm_dt.bias", heads};
    layout.modules["linear_attn.norm"] = {"ssm_norm"};
  }
};

}  // namespace

std::unique_ptr<Family> qwen3_5_family() { return std::make_unique<Qwen35>(); }

}  // namespace bitsmith
