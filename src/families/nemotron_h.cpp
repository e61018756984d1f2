#include <algorithm>
#include <nlohmann/json.hpp>

#include "blocks/mamba.h"
#include "families/decoder.h"

namespace bitsmith {

namespace {

// Each layer is one branch: Mamba-2 (M), attention without positions (*), an MLP without a gate (-), or such experts
// (E).
class NemotronH : public Family {
 public:
  std::vector<std::string_view> model_types() const override { return {"nemotron_h"}; }

  std::string_view defaults(std::string_view) const override {
    return R"({"max_position_embeddings": 4096, "num_key_value_heads": 8, "head_dim": 128, "intermediate_size": 21504,
               "layer_norm_epsilon": 1e-5, "attention_bias": false, "mlp_bias": false, "use_bias": false,
               "mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4,
               "use_conv_bias": true, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 7688,
               "moe_shared_expert_intermediate_size": 7688, "routed_scaling_factor": 1.0, "n_group": 1,
               "topk_group": 1, "norm_topk_prob": true})";
  }

  int layer_count(const ConfigFields& fields) const override { return static_cast<int>(pattern(fields).size()); }

  void describe(const ConfigFields& fields, ModelConfig& config) const override {
    fields.require_text("mlp_hidden_act", "relu2");
    fields.require_text("mamba_hidden_act", "silu");
    fields.require_flag("attention_bias", false);
    config.norm.epsilon = static_cast<float>(fields.positive("layer_norm_epsilon"));
    config.mlx_prefixes.body = config.source_prefixes.body = "backbone.";
    config.embedding_name = "embeddings";
    config.final_norm_name = "norm_f";
    const std::string kinds = pattern(fields);
    for (Layer& layer : config.layers) {
      Branch branch{layer.norm("norm", config.norm), {}};
      switch (kinds[layer.index]) {
        case 'M': branch.block = layer.block<Mamba>("mixer", mamba(fields, config)); break;
        case '*': branch.block = layer.block<Attention>("mixer", {read_attention_shape(fields, config), {}, {}}); break;
        case '-':
          branch.block = layer.block<Mlp>("mixer", {fields.size("intermediate_size", kMaxWidth),
                                                    Nonlinearity::kReluSquared, fields.flag("mlp_bias", false)});
          break;
        default:
          branch.block = layer.block<MixtureOfExperts>("mixer", experts(fields, config));
          layer.tensor("mixer.gate").never_quantized = true;
      }
      layer.add(branch);
    }
  }

  void write_mlx_config(const ConfigFields& fields, const ModelConfig& config, Json& json) const override {
    fields.add_defaults(json);
    json["num_key_value_heads"] = read_attention_shape(fields, config).kv_heads;
    json["hybrid_override_pattern"] = pattern(fields);
    json["num_hidden_layers"] = config.layer_count();
    const Mamba::Options options = mamba(fields, config);
    json["n_groups"] = options.sizes.groups;
    json["conv_kernel"] = options.taps;
    json["use_conv_bias"] = options.conv_bias;
    json["mamba_proj_bias"] = options.bias;
    json["time_step_limit"] = {options.sizes.least_step, options.sizes.most_step};
    if (config.experts == 0) return;
    json["n_routed_experts"] = config.experts;
    json["n_shared_experts"] = 1;
  }

  void check(const ConfigFields& fields, const ModelConfig& config, const Json&,
             LoaderFindings& findings) const override {
    check_untied(config, findings);
    check_keys(fields, {"mamba_proj_bias", "use_bias", "use_conv_bias", "mlp_bias", "attention_bias", "n_groups"},
               findings);
    const std::string kinds = pattern(fields);
    findings.require(kinds.find('M') != std::string::npos && kinds.find('*') != std::string::npos,
                     "mlx-lm's nemotron_h fails without both Mamba and attention layers");
    note_lone_expert(fields, config, findings);
  }

  void change_layer_count(const ConfigFields& fields, int layers, Json& text) const override {
    std::string kinds = pattern(fields);
    while (std::ssize(kinds) < layers) kinds += kinds;
    text["hybrid_override_pattern"] = kinds.substr(0, layers);
    for (const char* key : kListKeys) text.erase(key);
  }

 private:
  static constexpr const char* kListKeys[] = {"layers_block_type", "layer_types"};

  static std::string pattern(const ConfigFields& fields) {
    constexpr std::pair<const char*, char> kLetters[] = {
        {"linear_attention", 'M'}, {"mamba", 'M'}, {"full_attention", '*'},
        {"attention", '*'},        {"mlp", '-'},   {"moe", 'E'}};
    const auto* list_key = std::ranges::find_if(kListKeys, [&](const char* key) { return fields.given(key); });
    const bool listed = list_key != std::end(kListKeys);
    const char* key = listed ? *list_key : "hybrid_override_pattern";
    std::string kinds = listed ? "" : fields.text(key, "");
    for (const Json& name : listed ? *fields.find(key) : Json::array()) {
      const auto* found = std::ranges::find_if(kLetters, [&](const auto& entry) { return name == entry.first; });
      kinds += found != std::end(kLetters) ? found->second : '?';
    }
    if (kinds.empty() || std::ssize(kinds) > kMaxLayers || kinds.find_first_not_of("M*-E") != std::string::npos) {
      fields.refuse(
          key, listed ? "linear_attention, full_attention, mlp or moe for each layer" : "M, *, - or E for each layer");
    }
    return kinds;
  }

  static Mamba::Options mamba(const ConfigFields& fields, const ModelConfig& config) {
    // transformers lets the older of two names win.
    const auto either = [&](const char* older, const char* newer) { return fields.given(older) ? older : newer; };
    StateSpace space{fields.size("mamba_num_heads", kMaxHeads), fields.size("mamba_head_dim", kMaxHeadDim),
                     fields.size("ssm_state_size", kMaxHeadDim),
                     fields.size(either("mamba_n_groups", "n_groups"), kMaxHeads)};
    if (space.heads % space.groups != 0) fields.refuse("n_groups", "a divisor of mamba_num_heads");
    read_step_limits(fields, either("mamba_dt_limit", "time_step_limit"), space);
    return {space,
            fields.size(either("mamba_d_conv", "conv_kernel"), kMaxConvWidth, {}, 2),
            {.epsilon = config.norm.epsilon, .groups = space.groups},
            fields.flag("use_bias", false),
            fields.flag(either("mamba_conv_bias", "use_conv_bias"), true)};
  }

  static MixtureOfExperts::Options experts(const ConfigFields& fields, const ModelConfig& config) {
    fields.require_flag("mlp_bias", false);
    MixtureOfExperts::Options options = read_sigmoid_experts(fields, config);
    options.nonlinearity = Nonlinearity::kReluSquared;
    options.shared_width = fields.size("moe_shared_expert_intermediate_size", kMaxWidth);
    options.latent = fields.size("moe_latent_size", kMaxHidden, 0, 0);
    options.stack_names = {.up = "fc1", .down = "fc2"};
    options.up_sources.push_back({"experts.up_proj"});
    options.down_sources.push_back({"experts.down_proj"});
    return options;
  }
};

}  // namespace

std::unique_ptr<Family> nemotron_h_family() { return std::make_unique<NemotronH>(); }

}  // namespace bitsmith
