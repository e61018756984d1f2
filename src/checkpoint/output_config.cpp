#include "checkpoint/output_config.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "format/float_modes.h"

namespace bitsmith {

namespace {

Json mode_settings(AffineSpec spec, std::string_view mode = "affine") {
  Json settings;
  settings["group_size"] = spec.group;
  settings["bits"] = spec.bits;
  settings["mode"] = mode;
  return settings;
}

// The default is the form that most parameters take; each other module gets an entry.
Json quantization_object(const Blueprint& blueprint) {
  std::map<std::pair<int, int>, int64_t> parameters;
  for (const TensorChoice& choice : blueprint.tensors) {
    if (choice.spec) parameters[{choice.spec->bits, choice.spec->group}] += choice.tensor.parameters();
  }
  const Json mxfp4 = mode_settings({kMxfp4->bits, kMxfp4->group}, kMxfp4->name);
  const auto is_copied = [](const TensorChoice& choice) { return choice.tensor.copied; };
  if (parameters.empty()) return std::ranges::any_of(blueprint.tensors, is_copied) ? mxfp4 : Json();
  const auto commonest =
      std::ranges::max_element(parameters, {}, [](const auto& entry) { return entry.second; })->first;
  const AffineSpec usual{commonest.first, commonest.second};
  Json object = mode_settings(usual);
  for (const TensorChoice& choice : blueprint.tensors) {
    if (choice.spec && *choice.spec != usual) object[choice.tensor.name] = mode_settings(*choice.spec);
    if (is_copied(choice)) object[choice.tensor.name] = mxfp4;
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

Json dense_config(const Json& source, DType type, bool keep_vision) {
  Json json = source;
  clean_config_object(json, type);
  if (json.contains("text_config") && json["text_config"].is_object()) clean_config_object(json["text_config"], type);
  if (keep_vision) return json;
  for (const char* tower : {"vision_config", "audio_config"}) json.erase(tower);
  return json;
}

Json mlx_config(const Json& source, const Blueprint& blueprint, std::span<const Token> stop_tokens, bool keep_vision) {
  Json json = config_for_mlx(dense_config(source, blueprint.type, keep_vision));
  // Vision loaders, which read the nested form, want a list.
  if (stop_tokens.size() == 1 && !json.contains("text_config")) {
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

Json mtp_config(const Json& source, const Blueprint& head) {
  const Json model = config_for_mlx(dense_config(source, head.type, false));
  Json json = {{"model_type", "qwen3_5_mtp"},
               {"text_config", model.at("text_config")},
               {"block_size", 3},
               {"tie_word_embeddings", model.at("tie_word_embeddings")}};
  json["text_config"]["mtp_num_hidden_layers"] = 1;
  json["text_config"]["tie_word_embeddings"] = json["tie_word_embeddings"];
  if (const Json quantization = quantization_object(head); !quantization.is_null()) {
    json["quantization"] = quantization;
    json["quantization_config"] = quantization;
  }
  return json;
}

}  // namespace bitsmith
