#include "checkpoint/output_config.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "checkpoint/layouts.h"
#include "families/config_fields.h"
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

// The default is the form that most parameters take; each other module gets an entry, and a second one without
// `optional_prefix`.
Json quantization_object(const Blueprint& blueprint, std::string_view optional_prefix = {}) {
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
    if (!is_copied(choice) && choice.spec.value_or(usual) == usual) continue;
    for (const std::string& module : module_names(choice)) {
      for (const std::string& name : {module, module.substr(optional_prefix.size())})
        object[name] = choice.spec ? mode_settings(*choice.spec) : mxfp4;
    }
  }
  return object;
}

void clean_config_object(Json& object, DType type) {
  // The last two point loaders at code in the folder, which is never copied.
  for (const char* key : {"quantization", "quantization_config", "compression_config", "auto_map", "model_file"})
    object.erase(key);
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
  json.erase("audio_config");
  const std::optional<VisionTower> tower = parse_model_config(source, "config.json").vision;
  if (!tower || !tower->needs_config) json.erase("vision_config");
  return json;
}

void write_boundary_tokens(const BoundaryTokens& boundaries, Json& config) {
  const auto& [begin, stops] = boundaries;
  Json& text = text_fields(config);
  if (begin) text["bos_token_id"] = *begin;
  if (begin && config.contains("bos_token_id")) config["bos_token_id"] = *begin;
  if (stops.empty()) return;
  const Json own = text.value("eos_token_id", Json());
  const auto is_stop = [&](const Json& id) {
    return std::ranges::count(stops, id, [](Token stop) { return Json(stop); }) > 0;
  };
  if (!std::all_of(own.begin(), own.end(), is_stop) && !parse_model_config(config, "config.json").carries_tokens) {
    text["eos_token_id"] = stops.front();
  }
  // Vision loaders, which read the nested form, want a list.
  config["eos_token_id"] = stops.size() == 1 && &text == &config ? Json(stops.front()) : Json(stops);
}

Json mlx_config(const Json& source, const Blueprint& blueprint, const BoundaryTokens& boundaries, bool keep_vision) {
  Json json = config_for_mlx(dense_config(source, blueprint.type, keep_vision));
  const ModelConfig config = parse_model_config(json, "config.json");

  write_boundary_tokens(boundaries, json);
  if (const Json quantization =
          quantization_object(blueprint, config.loader_drops_prefix ? config.mlx_prefixes.head : "");
      !quantization.is_null()) {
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
  for (const TensorChoice& choice : head.tensors) {
    if (choice.tensor.tensor_class != TensorClass::kRoutedExperts) continue;
    json["text_config"].erase("num_local_experts");
    json["text_config"]["num_experts"] = choice.tensor.count;
  }
  json["text_config"]["tie_word_embeddings"] = json["tie_word_embeddings"];
  if (const Json quantization = quantization_object(head); !quantization.is_null()) {
    json["quantization"] = quantization;
    json["quantization_config"] = quantization;
  }
  return json;
}

}  // namespace bitsmith
