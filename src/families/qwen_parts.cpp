#include "families/qwen_parts.h"

#include <nlohmann/json.hpp>

namespace bitsmith {

void use_qwen_vision_names(ModelConfig& config) {
  config.mlx_prefixes = {"language_model.model.", "language_model."};
  if (config.nested) config.source_prefixes.body = "model.language_model.";
  config.vision = {{{"visual.", "vision_tower."}, {"vision_tower.", "vision_tower."}}, "patch_embed.proj.weight"};
}

void nest_text_config(Json text, const ModelConfig& config, Json& json) {
  text["model_type"] = config.model_type + "_text";
  if (!config.nested) json = Json::object();
  for (const char* key : {"architectures", "dtype"}) {
    if (!json.contains(key) && text.contains(key)) json[key] = text[key];
  }
  json["model_type"] = config.model_type;
  json["tie_word_embeddings"] = config.tied_embeddings;
  json["text_config"] = std::move(text);
}

Attention::Options read_gated_attention(const ConfigFields& fields, ModelConfig& config) {
  Attention::Options attention = read_attention(fields, config, true);
  attention.qk_norm = config.norm;
  attention.output_gate = true;
  return attention;
}

MixtureOfExperts::Options read_experts_with_shared(const ConfigFields& fields) {
  MixtureOfExperts::Options options = read_experts(fields, "moe_intermediate_size");
  options.shared_width = fields.size("shared_expert_intermediate_size", kMaxWidth);
  options.renormalize = true;
  add_fused_sources(options);
  add_numbered_sources(options);
  return options;
}

Json hybrid_text_config(const ConfigFields& fields, const ModelConfig& config) {
  Json text = fields.json();
  spell_out_sizes(fields, config, text);
  if (config.experts > 0) text["num_experts"] = config.experts;
  const DeltaNet net = read_delta_net(fields, config);
  text["linear_num_key_heads"] = net.key_heads;
  text["linear_num_value_heads"] = net.value_heads;
  text["linear_key_head_dim"] = net.key_dim;
  text["linear_value_head_dim"] = net.value_dim;
  text["linear_conv_kernel_dim"] = net.conv_width;
  const RopeConfig rope(fields);
  Json& parameters = text["rope_parameters"] = rope.parameters();
  parameters["partial_rotary_factor"] = rope.fraction();
  if (!parameters["mrope_section"].is_array()) parameters["mrope_section"] = std::vector<int>{11, 11, 10};
  text.erase("rope_scaling");
  return text;
}

}  // namespace bitsmith
