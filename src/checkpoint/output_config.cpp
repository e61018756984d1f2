#include "checkpoint/output_config.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace bitsmith {

namespace {

// The rotary settings in one object, whichever way the source spelled them.
Json rope_settings(const Json& fields, const ModelConfig& config) {
  Json rope = Json::object();
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    if (fields.contains(key) && fields[key].is_object()) rope.update(fields[key]);
  }
  if (fields.contains("rope_scaling") && fields["rope_scaling"].contains("type")) {
    rope["rope_type"] = fields["rope_scaling"].value("rope_type", fields["rope_scaling"]["type"]);
  }
  if (!rope["rope_type"].is_string()) rope["rope_type"] = rope["type"].is_string() ? rope["type"] : Json("default");
  if (rope["rope_type"] == "mrope") rope["rope_type"] = "default";
  rope.erase("type");
  if (rope["rope_type"] == "yarn" && !rope["original_max_position_embeddings"].is_number()) {
    rope["original_max_position_embeddings"] = config.max_positions;
  }
  rope["rope_theta"] = config.rope_base;
  return rope;
}

// MLX loaders have defaults of their own, or none, so nothing is left to a default.
void spell_out_sizes(Json& fields, const ModelConfig& config) {
  if (!fields["rms_norm_eps"].is_number()) fields["rms_norm_eps"] = 1e-6;
  fields["num_key_value_heads"] = config.kv_heads;
  fields["head_dim"] = config.head_dim;
  fields["max_position_embeddings"] = config.max_positions;
  fields["tie_word_embeddings"] = config.tied_embeddings;
  if (config.experts == 0) return;
  fields["num_experts"] = config.experts;
  fields["norm_topk_prob"] = config.renormalize_routes;
  if (config.shifted_norms) return;
  if (!fields["decoder_sparse_step"].is_number()) fields["decoder_sparse_step"] = 1;
  if (fields["mlp_only_layers"].is_null()) fields["mlp_only_layers"] = Json::array();
  if (!fields["intermediate_size"].is_number()) fields["intermediate_size"] = config.expert_width;
}

Json flat_mlx_config(Json json, const ModelConfig& config) {
  spell_out_sizes(json, config);
  Json scaling = rope_settings(json, config);
  if (json.contains("rope_parameters")) json["rope_parameters"] = scaling;
  scaling.erase("rope_theta");
  json["rope_theta"] = config.rope_base;
  json["rope_scaling"] = scaling["rope_type"] == "default" ? Json() : scaling;
  return json;
}

Json nested_mlx_config(const Json& source, const ModelConfig& config) {
  Json fields = text_fields(source);
  spell_out_sizes(fields, config);
  const int interval = attention_interval(config);
  if (interval == 0) {
    fail(ErrorKind::kInput,
         "config.json: layer_types does not repeat at one interval, and MLX loaders can build no other model");
  }
  fields["model_type"] = config.model_type + "_text";
  fields["full_attention_interval"] = interval;
  fields["linear_num_key_heads"] = config.delta_key_heads;
  fields["linear_num_value_heads"] = config.delta_value_heads;
  fields["linear_key_head_dim"] = config.delta_key_dim;
  fields["linear_value_head_dim"] = config.delta_value_dim;
  fields["linear_conv_kernel_dim"] = config.conv_width;
  Json rope = rope_settings(fields, config);
  rope["partial_rotary_factor"] = config.rope_fraction;
  if (!rope["mrope_section"].is_array()) rope["mrope_section"] = std::vector<int>{11, 11, 10};
  fields["rope_parameters"] = rope;
  fields.erase("rope_scaling");

  Json json = source.contains("text_config") ? source : Json::object();
  for (const char* key : {"architectures", "dtype"}) {
    if (!json.contains(key) && fields.contains(key)) json[key] = fields[key];
  }
  json["model_type"] = config.model_type;
  json["tie_word_embeddings"] = config.tied_embeddings;
  json["text_config"] = fields;
  return json;
}

Json affine_settings(AffineSpec spec) {
  Json settings;
  settings["group_size"] = spec.group;
  settings["bits"] = spec.bits;
  settings["mode"] = "affine";
  return settings;
}

// The default is the form that most parameters take; each other module gets an entry.
Json quantization_object(const Blueprint& blueprint) {
  std::map<std::pair<int, int>, int64_t> parameters;
  for (const TensorChoice& choice : blueprint.tensors) {
    if (choice.spec) parameters[{choice.spec->bits, choice.spec->group}] += choice.tensor.parameters();
  }
  if (parameters.empty()) return {};
  const auto commonest =
      std::ranges::max_element(parameters, {}, [](const auto& entry) { return entry.second; })->first;
  const AffineSpec usual{commonest.first, commonest.second};
  Json object = affine_settings(usual);
  for (const TensorChoice& choice : blueprint.tensors) {
    if (choice.spec && *choice.spec != usual) object[choice.tensor.name] = affine_settings(*choice.spec);
  }
  return object;
}

void clean_config_object(Json& object, DType type) {
  // The last two point loaders at code in the folder, which is never copied.
  for (const char* key : {"quantization", "quantization_config", "auto_map", "model_file"}) object.erase(key);
  const char* name = type == DType::kBf16 ? "bfloat16" : type == DType::kF16 ? "float16" : "float32";
  if (object.contains("torch_dtype")) object["torch_dtype"] = name;
  if (object.contains("dtype") || !object.contains("torch_dtype")) object["dtype"] = name;
}

}  // namespace

int attention_interval(const ModelConfig& config) {
  const auto first = std::ranges::find(config.layers, false, &LayerKind::delta_net);
  const int interval = static_cast<int>(first - config.layers.begin()) + 1;
  for (int i = 0; i < config.layer_count(); ++i) {
    if (config.layers[i].delta_net != ((i + 1) % interval != 0)) return 0;
  }
  return interval;
}

Json dense_config(const Json& source, DType type, bool keep_vision) {
  Json json = source;
  clean_config_object(json, type);
  if (json.contains("text_config") && json["text_config"].is_object()) clean_config_object(json["text_config"], type);
  if (!keep_vision) json.erase("vision_config");
  return json;
}

Json mlx_config(const Json& source, const Blueprint& blueprint, std::span<const Token> stop_tokens, bool keep_vision) {
  const ModelConfig config = parse_model_config(source, "config.json");
  const Json dense = dense_config(source, blueprint.type, keep_vision);
  Json json = config.shifted_norms ? nested_mlx_config(dense, config) : flat_mlx_config(dense, config);
  if (stop_tokens.size() == 1 && !config.shifted_norms) {
    json["eos_token_id"] = stop_tokens.front();
  } else if (!stop_tokens.empty()) {
    json["eos_token_id"] = std::vector<Token>(stop_tokens.begin(), stop_tokens.end());
  }
  if (const Json quantization = quantization_object(blueprint); !quantization.is_null()) {
    json["quantization"] = quantization;
    json["quantization_config"] = quantization;
  }
  return json;
}

}  // namespace bitsmith
