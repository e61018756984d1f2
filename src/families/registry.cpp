#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "families/decoder.h"
#include "families/family.h"

namespace bitsmith {

// Each is defined in the file of its name.
std::unique_ptr<Family> deepseek_family();
std::unique_ptr<Family> gemma3_family();
std::unique_ptr<Family> gemma4_family();
std::unique_ptr<Family> gpt_oss_family();
std::unique_ptr<Family> granite_family();
std::unique_ptr<Family> lfm2_family();
std::unique_ptr<Family> llama_family();
std::unique_ptr<Family> minimax_family();
std::unique_ptr<Family> mistral_family();
std::unique_ptr<Family> muse_glimmer_family();
std::unique_ptr<Family> nemotron_h_family();
std::unique_ptr<Family> olmo3_family();
std::unique_ptr<Family> phi3_family();
std::unique_ptr<Family> qwen2_family();
std::unique_ptr<Family> qwen3_family();
std::unique_ptr<Family> qwen3_5_family();
std::unique_ptr<Family> qwen3_next_family();
std::unique_ptr<Family> qwen4_exp_family();
std::unique_ptr<Family> smollm3_family();

namespace {

constexpr std::unique_ptr<Family> (*kFamilies[])() = {
    deepseek_family, gemma3_family,  gemma4_family,       gpt_oss_family,    granite_family, lfm2_family, llama_family,
    minimax_family,  mistral_family, muse_glimmer_family, nemotron_h_family, olmo3_family,   phi3_family, qwen2_family,
    qwen3_family,    qwen3_5_family, qwen3_next_family,   qwen4_exp_family,  smollm3_family,
};

// The name in the family's model_types() that `type` is or stands for. Empty if there is none.
std::string known_type(const Family& family, const std::string& type) {
  for (const auto& [alias, known] : family.aliases()) {
    if (alias == type) return std::string(known);
  }
  return std::ranges::count(family.model_types(), type) > 0 ? type : "";
}

// Families are named after their forerunners, so this goes by the longest run of letters in common, and then by length.
std::string_view nearest_type(std::string_view type, std::span<const std::string_view> known) {
  constexpr size_t kLongestType = 64;
  type = type.substr(0, kLongestType);
  return std::ranges::max(known, {}, [&](std::string_view other) {
    size_t run = 0;
    for (size_t first = 0; first < type.size(); ++first) {
      while (first + run < type.size() && other.find(type.substr(first, run + 1)) != std::string_view::npos) ++run;
    }
    return std::pair(run, -std::abs(std::ssize(other) - std::ssize(type)));
  });
}

std::unique_ptr<Family> find_family(const ConfigFields& outer) {
  const std::string type = outer.text("model_type", "");
  std::vector<std::string_view> known;
  for (const auto make : kFamilies) {
    std::unique_ptr<Family> family = make();
    if (!known_type(*family, type).empty()) return family;
    std::ranges::copy(family->model_types(), std::back_inserter(known));
  }
  if (type.empty()) outer.refuse("model_type", fmt::format("one of {}", fmt::join(known, ", ")));
  const std::string inner = outer.object("text_config").text("model_type", "");
  const std::string_view nearest =
      std::ranges::count(known, inner) > 0 ? std::string_view(inner) : nearest_type(type, known);
  outer.refuse(
      "model_type",
      fmt::format("one that bitsmith reads. The nearest is {}, and renaming it would not make it that; all are {}",
                  nearest, fmt::join(known, ", ")));
}

// A wrapper may hold several kinds of text model, each with its own defaults.
std::string type_of_text_model(const Family& family, const ConfigFields& outer) {
  const std::string inner = known_type(family, outer.object("text_config").text("model_type", ""));
  return inner.empty() ? known_type(family, outer.text("model_type", "")) : inner;
}

// A config, read by its family.
struct ParsedConfig {
  ParsedConfig(const Json& json, std::string_view name, bool as_mlx_lm = false, std::vector<float> rotary_divisors = {})
      : outer(json, name),
        family(find_family(outer)),
        fields(text_fields(json), name, family->defaults(type_of_text_model(*family, outer))) {
    config.as_mlx_lm = as_mlx_lm;
    config.rotary_divisors = std::move(rotary_divisors);
    config.model_type = known_type(*family, outer.text("model_type", ""));
    config.nested = &fields.json() != &json;
    config.hidden = fields.size("hidden_size", kMaxHidden);
    config.vocab = fields.size("vocab_size", kMaxVocab);
    config.max_positions = fields.size("max_position_embeddings", kMaxPositions);
    config.norm.epsilon = static_cast<float>(fields.positive("rms_norm_eps", 1e-6));
    read_tie();

    const int layers = family->layer_count(fields);
    for (int index = 0; index < layers; ++index) config.layers.push_back({index, config.hidden});
    family->describe(fields, config);
    config.complete();
  }

  void read_tie() {
    constexpr const char* kKey = "tie_word_embeddings";
    const bool by_text_fields = (fields.given(kKey) || !outer.given(kKey)) && fields.flag(kKey, false);
    config.tied_embeddings = outer.flag(kKey, false) || by_text_fields;
  }

  ConfigFields outer;
  std::unique_ptr<Family> family;
  ConfigFields fields;
  ModelConfig config;
};

}  // namespace

ModelConfig parse_model_config(const Json& json, std::string_view name, bool as_mlx_lm,
                               std::vector<float> rotary_divisors) {
  if (!json.is_object()) fail(ErrorKind::kInput, "{} is not a JSON object; give a model's config.json", name);
  return ParsedConfig(json, name, as_mlx_lm, std::move(rotary_divisors)).config;
}

Json with_layer_count(const Json& json, int layers) {
  const ParsedConfig parsed(json, "config.json");
  Json result = json;
  Json& text = text_fields(result);
  text["num_hidden_layers"] = layers;
  for (const char* key : {"layer_types", "mlp_layer_types", "no_rope_layers", "layer_rope_theta"}) {
    const Json* list = parsed.fields.find(key);
    if (!list || !list->is_array() || list->empty()) continue;
    text[key] = Json::array();
    for (int i = 0; i < layers; ++i) text[key].push_back((*list)[i % list->size()]);
  }
  parsed.family->change_layer_count(parsed.fields, layers, text);
  return result;
}

Json config_for_mlx(const Json& json) {
  const ParsedConfig parsed(json, "config.json");
  Json result = json;
  result["model_type"] = known_type(*parsed.family, parsed.outer.text("model_type", ""));
  parsed.family->write_mlx_config(parsed.fields, parsed.config, result);
  return result;
}

LoaderFindings check_config_for_mlx(const Json& json) {
  const ParsedConfig parsed(json, "config.json");
  LoaderFindings findings;
  parsed.family->check(parsed.fields, parsed.config, json, findings);
  check_unscaled_rope(parsed.fields, parsed.config, findings);
  return findings;
}

bool has_mixed_quantization(const Json& json) {
  const Json settings = json.value("quantization", Json());
  const auto differs = [&](const Json& entry) {
    return entry.is_object() && std::ranges::any_of(std::array{"bits", "group_size", "mode"}, [&](const char* key) {
             return entry.contains(key) && entry[key] != settings.value(key, Json("affine"));
           });
  };
  return settings.is_object() && std::any_of(settings.begin(), settings.end(), differs);
}

}  // namespace bitsmith
