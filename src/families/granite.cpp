#include <nlohmann/json.hpp>

#include "families/decoder.h"

namespace bitsmith {

namespace {

// Llama, with a multiplier each on the embedding, the attention scores, the branches and the logits.
class Granite : public Family {
 public:
  std::vector<std::string_view> model_types() const override { return {"granite", "granitemoe"}; }

  std::string_view defaults(std::string_view) const override {
    return R"({"max_position_embeddings": 2048, "num_local_experts": 8, "num_experts_per_tok": 2})";
  }

  void describe(const ConfigFields& fields, ModelConfig& config) const override {
    const auto multiplier = [&](const char* key) { return static_cast<float>(fields.positive(key, 1)); };
    config.embedding_scale = multiplier("embedding_multiplier");
    config.logit_scale = 1 / multiplier("logits_scaling");
    read_full_attention(fields);
    Attention::Options attention = read_attention(fields, config);
    attention.shape.scale = multiplier("attention_multiplier");
    for (Layer& layer : config.layers) {
      add_mixer<Attention>(layer, config, "self_attn", attention);
      layer.tensor("self_attn.o_proj").mlx_lm_protects = true;
      sparse(config) ? add_experts(fields, config, layer) : add_mlp(fields, config, layer);
      for (Branch& branch : layer.branches) branch.scale = multiplier("residual_multiplier");
    }
    config.mlx_lm_protects_head = true;
    config.gguf = {config.model_type, attention.shape, RopeConfig(fields).base()};
    config.gguf.interleave_rotary_pairs(attention.shape);
    for (const auto& [key, name] : {std::pair("embedding_scale", "embedding_multiplier"),
                                    {"attention.scale", "attention_multiplier"},
                                    {"residual_scale", "residual_multiplier"},
                                    {"logit_scale", "logits_scaling"}}) {
      config.gguf.settings[key] = multiplier(name);
    }
    config.gguf.modules["block_sparse_moe.router.layer"] = {"ffn_gate_inp"};
    for (const std::string part : {"gate", "up", "down"}) {
      config.gguf.modules["block_sparse_moe.switch_mlp." + part + "_proj"] = {"ffn_" + part + "_exps"};
    }
  }

  // mlx-lm has no defaults for this family.
  void write_mlx_config(const ConfigFields& fields, const ModelConfig& config, Json& json) const override {
    Family::write_mlx_config(fields, config, json);
    for (const char* key : kMultipliers) json[key] = fields.positive(key, 1);
    json["attention_bias"] = fields.flag("attention_bias", false);
    if (sparse(config)) {
      json["num_local_experts"] = config.experts;
      json["num_experts_per_tok"] = config.top_k;
    } else {
      json["mlp_bias"] = fields.flag("mlp_bias", false);
    }
  }

  void check(const ConfigFields& fields, const ModelConfig& config, const Json&,
             LoaderFindings& findings) const override {
    check_flat_config(fields, findings);
    check_plain_head_dim(fields, config, findings);
    if (sparse(config)) note_unknown_to_swift(config, findings);
    findings.note_if(
        config.embedding_scale != 1,
        "mlx-vlm's Granite, which LM Studio uses, leaves out embedding_multiplier when it is given token ids, and "
        "then computes other logits");
    for (const char* key : kMultipliers) {
      findings.require(fields.given(key), std::string("config.json has no ") + key + ", which mlx-lm needs; add it");
    }
  }

 private:
  static constexpr const char* kMultipliers[] = {"embedding_multiplier", "attention_multiplier", "residual_multiplier",
                                                 "logits_scaling"};

  static bool sparse(const ModelConfig& config) { return config.model_type == "granitemoe"; }

  static void add_mlp(const ConfigFields& fields, const ModelConfig& config, Layer& layer) {
    Mlp::Options mlp = read_mlp(fields);
    mlp.bias = fields.flag("mlp_bias", false);
    add_feed_forward<Mlp>(layer, config, "mlp", mlp);
    layer.tensor("mlp.down_proj").mlx_lm_protects = true;
  }

  // The published names come first, then those that transformers 5 has in memory.
  static void add_experts(const ConfigFields& fields, const ModelConfig& config, Layer& layer) {
    MixtureOfExperts::Options experts = read_experts(fields, "intermediate_size");
    experts.renormalize = true;
    experts.router = "router.layer";
    add_fused_sources(experts, "input_linear.weight", "output_linear.weight");
    add_fused_sources(experts);
    add_numbered_sources(experts);
    add_feed_forward<MixtureOfExperts>(layer, config, "block_sparse_moe", experts);
    layer.tensor("block_sparse_moe.switch_mlp.down_proj").mlx_lm_protects = true;
    layer.tensor("block_sparse_moe.router.layer").sources = {{"block_sparse_moe.router.layer.weight"},
                                                             {"block_sparse_moe.router.weight"}};
  }
};

}  // namespace

std::unique_ptr<Family> granite_family() { return std::make_unique<Granite>(); }

}  // namespace bitsmith
