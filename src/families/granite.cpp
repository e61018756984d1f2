#include <nlohmann/json.hpp>

#include "blocks/mamba.h"
#include "families/decoder.h"

namespace bitsmith {

namespace {

// Llama, with a multiplier each on the embedding, the attention scores, the branches and the logits. In
// granitemoehybrid, layers may have Mamba-2 in place of attention, and an MLP stands beside the experts or alone.
class Granite : public Family {
 public:
  std::vector<std::string_view> model_types() const override { return {"granite", "granitemoe", "granitemoehybrid"}; }

  std::string_view defaults(std::string_view model_type) const override {
    if (model_type == "granitemoehybrid") {
      return R"({"max_position_embeddings": 2048, "num_local_experts": 8, "num_experts_per_tok": 2,
                 "shared_intermediate_size": 1024, "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256,
                 "mamba_d_conv": 4, "mamba_expand": 2, "mamba_conv_bias": true, "mamba_proj_bias": false})";
    }
    return R"({"max_position_embeddings": 2048, "num_local_experts": 8, "num_experts_per_tok": 2})";
  }

  void describe(const ConfigFields& fields, ModelConfig& config) const override {
    const auto multiplier = [&](const char* key) { return static_cast<float>(fields.positive(key, 1)); };
    config.embedding_scale = multiplier("embedding_multiplier");
    config.logit_scale = 1 / multiplier("logits_scaling");
    config.mlx_lm_ignores_rope_scaling = hybrid(config);
    Attention::Options attention = read_attention(fields, config);
    attention.shape.scale = multiplier("attention_multiplier");
    if (hybrid(config) && !has_rotary(fields, config)) attention.rotary = {};
    const std::vector<bool> attends = hybrid(config) ? attention_layers(fields) : read_full_attention(fields);
    for (Layer& layer : config.layers) {
      if (attends[layer.index]) {
        add_mixer<Attention>(layer, config, "self_attn", attention);
      } else {
        add_mixer<Mamba>(layer, config, "mamba", mamba(fields, config));
      }
      sparse(fields, config) ? add_experts(fields, config, layer) : add_mlp(fields, config, layer);
      for (Branch& branch : layer.branches) branch.scale = multiplier("residual_multiplier");
    }
    if (hybrid(config)) return;
    for (Layer& layer : config.layers) {
      for (TensorInfo& tensor : layer.tensors) tensor.mlx_lm_protects |= tensor.writes && tensor.is_matrix();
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
    if (hybrid(config)) write_hybrid_config(fields, config, json);
    if (config.experts > 0) {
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
    if (config.model_type == "granitemoe") note_unknown_to_swift(config, findings);
    findings.note_if(hybrid(config) && fields.size("mamba_n_groups", kMaxHeads) > 1,
                     "mlx-lm's granitemoehybrid normalizes all groups of Mamba heads together, so a build computes "
                     "other logits than transformers does");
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

  static bool hybrid(const ModelConfig& config) { return config.model_type == "granitemoehybrid"; }

  static bool sparse(const ConfigFields& fields, const ModelConfig& config) {
    return hybrid(config) ? fields.size("num_local_experts", kMaxExperts, {}, 0) > 0
                          : config.model_type == "granitemoe";
  }

  // The libraries differ if the key is absent.
  static bool has_rotary(const ConfigFields& fields, const ModelConfig& config) {
    const std::string kind = fields.text("position_embedding_type", "");
    return config.as_mlx_lm ? kind != "nope" : kind == "rope";
  }

  static std::vector<bool> attention_layers(const ConfigFields& fields) {
    Json json = fields.json();
    for (Json& kind : json["layer_types"]) {
      if (kind == "attention" || kind == "mamba") kind = kind == "mamba" ? "linear_attention" : "full_attention";
    }
    return read_full_attention({json, "config.json"}, "linear_attention", kMaxLayers + 1);
  }

  static Mamba::Options mamba(const ConfigFields& fields, const ModelConfig& config) {
    const int width = fields.size("mamba_expand", 16) * config.hidden, heads = fields.size("mamba_n_heads", kMaxHeads);
    StateSpace space{heads, width / heads, fields.size("mamba_d_state", kMaxHeadDim),
                     fields.size("mamba_n_groups", kMaxHeads)};
    if (width % heads != 0) fields.refuse("mamba_n_heads", "a divisor of mamba_expand times hidden_size");
    if (heads % space.groups != 0) fields.refuse("mamba_n_groups", "a divisor of mamba_n_heads");
    read_step_limits(fields, "time_step_limit", space);
    if (config.as_mlx_lm && !fields.given("time_step_limit"))
      std::tie(space.least_step, space.most_step) = std::pair(0.001F, 100.F);
    return {space,
            fields.size("mamba_d_conv", kMaxConvWidth, {}, 2),
            {.epsilon = config.norm.epsilon, .groups = config.as_mlx_lm ? 1 : space.groups},
            fields.flag("mamba_proj_bias", false),
            fields.flag("mamba_conv_bias", true)};
  }

  static void write_hybrid_config(const ConfigFields& fields, const ModelConfig& config, Json& json) {
    fields.add_defaults(json);
    json["position_embedding_type"] = has_rotary(fields, config) ? "rope" : "nope";
    Json& kinds = json["layer_types"] = Json::array();
    for (const bool attends : attention_layers(fields)) kinds.push_back(attends ? "attention" : "mamba");
    const StateSpace space = mamba(fields, config).sizes;
    json["mamba_d_head"] = space.head_dim;
    json["time_step_limit"] = {space.least_step, space.most_step};
    if (config.experts == 0) json["intermediate_size"] = config.mlp_width;
  }

  static void add_mlp(const ConfigFields& fields, const ModelConfig& config, Layer& layer) {
    require_silu(fields);
    const Mlp::Options mlp{
        .width = fields.size(hybrid(config) ? "shared_intermediate_size" : "intermediate_size", kMaxWidth),
        .bias = fields.flag("mlp_bias", false)};
    add_feed_forward<Mlp>(layer, config, "mlp", mlp);
    if (!hybrid(config)) return;
    layer.tensor("mlp.gate_proj").sources = {{"shared_mlp.input_linear.weight", 0, 2}};
    layer.tensor("mlp.up_proj").sources = {{"shared_mlp.input_linear.weight", 1, 2}};
    layer.tensor("mlp.down_proj").sources = {{"shared_mlp.output_linear.weight"}};
  }

  // The published names come first, then those that transformers 5 has in memory.
  static void add_experts(const ConfigFields& fields, const ModelConfig& config, Layer& layer) {
    MixtureOfExperts::Options experts = read_experts(fields, "intermediate_size");
    experts.renormalize = true;
    // The shared MLP lies beside the block, so each name is given in full.
    experts.router = "block_sparse_moe.router.layer";
    experts.stack = "block_sparse_moe.switch_mlp";
    add_fused_sources(experts, "input_linear.weight", "output_linear.weight");
    add_fused_sources(experts);
    add_numbered_sources(experts);
    for (auto* sources : {&experts.gate_sources, &experts.up_sources, &experts.down_sources}) {
      for (SourceName& source : *sources) source.name.insert(0, "block_sparse_moe.");
    }
    if (hybrid(config)) {
      experts.shared = "shared_mlp";
      experts.shared_width = fields.size("shared_intermediate_size", kMaxWidth);
      experts.shared_gate = false;
      experts.shared_names = {.gate = "input_linear", .up = "", .down = "output_linear"};
    }
    add_feed_forward<MixtureOfExperts>(layer, config, "", experts);
    layer.tensor("block_sparse_moe.router.layer").sources = {{"block_sparse_moe.router.layer.weight"},
                                                             {"block_sparse_moe.router.weight"}};
  }
};

}  // namespace

std::unique_ptr<Family> granite_family() { return std::make_unique<Granite>(); }

}  // namespace bitsmith
