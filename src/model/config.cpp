#include "model/config.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>
#include <optional>

#include "base/error.h"

namespace bitsmith {

namespace {

// Well above any published model, and low enough that no count of bytes overflows.
constexpr int kMaxLayers = 1024, kMaxHidden = 65'536, kMaxVocab = 4'194'304, kMaxHeads = 1024, kMaxHeadDim = 1024;
constexpr int kMaxWidth = 262'144, kMaxExperts = 4096, kMaxConvWidth = 16, kMaxPositions = 1 << 30;

// Typed, bounded access to one object of a config. A null counts as absent.
class ConfigFields {
 public:
  ConfigFields(const Json& object, std::string_view file) : object_(object), file_(file) {}

  const Json* find(const char* key) const {
    const auto found = object_.find(key);
    return found == object_.end() || found->is_null() ? nullptr : &*found;
  }

  [[noreturn]] void refuse(const char* key, std::string_view wanted) const {
    const Json* value = find(key);
    fail(ErrorKind::kInput, "{}: {} is {}; it must be {}", file_, key,
         value ? dump_json(*value).substr(0, 80) : "missing", wanted);
  }

  int size(const char* key, int most, std::optional<int> fallback = {}, int least = 1) const {
    const Json* value = find(key);
    double number = fallback.value_or(-1);
    if (value) number = value->is_number() ? value->get<double>() : -1;
    if (number < least || number > most || number != std::floor(number)) {
      refuse(key, fmt::format("a whole number from {} to {}", least, most));
    }
    return static_cast<int>(number);
  }

  double positive(const char* key, std::optional<double> fallback = {}) const {
    const Json* value = find(key);
    if (!value && fallback) return *fallback;
    const double number = value && value->is_number() ? value->get<double>() : 0;
    if (number < 1e-20 || number > 1e20) refuse(key, "a positive number");
    return number;
  }

  bool flag(const char* key, bool fallback) const {
    const Json* value = find(key);
    if (value && !value->is_boolean()) refuse(key, "true or false");
    return value ? value->get<bool>() : fallback;
  }

  std::string text(const char* key, const std::string& fallback) const {
    const Json* value = find(key);
    if (value && !value->is_string()) refuse(key, "a string");
    return value ? value->get<std::string>() : fallback;
  }

  ConfigFields object(const char* key) const {
    static const Json empty = Json::object();
    const Json* value = find(key);
    if (value && !value->is_object()) refuse(key, "an object");
    return {value ? *value : empty, file_};
  }

  // One number or a list of them.
  std::vector<int> indices(const char* key) const {
    std::vector<int> result;
    const Json* value = find(key);
    if (!value) return result;
    for (const Json& item : *value) {
      if (!item.is_number_integer() || item.get<double>() < 0 || item.get<double>() > kMaxVocab) {
        refuse(key, fmt::format("whole numbers from 0 to {}", kMaxVocab));
      }
      result.push_back(item.get<int>());
    }
    return result;
  }

  void require_flag(const char* key, bool wanted) const {
    if (flag(key, wanted) != wanted) refuse(key, fmt::format("{}, the only form implemented", wanted));
  }

 private:
  const Json& object_;
  std::string_view file_;
};

void apply_llama3_scaling(const ConfigFields& scaling, std::vector<double>& frequencies) {
  const double factor = scaling.positive("factor"), original = scaling.positive("original_max_position_embeddings");
  const double low = scaling.positive("low_freq_factor"), high = scaling.positive("high_freq_factor");
  if (high < low) scaling.refuse("high_freq_factor", "at least low_freq_factor");
  for (double& frequency : frequencies) {
    const double turns = original * frequency / (2 * std::numbers::pi);
    const double kept = std::clamp((turns - low) / std::max(high - low, 1e-9), 0.0, 1.0);
    frequency *= kept + (1 - kept) / factor;
  }
}

void apply_yarn_scaling(const ConfigFields& scaling, std::vector<double>& frequencies, ModelConfig& config) {
  const double factor = scaling.positive("factor"), width = 2.0 * static_cast<double>(frequencies.size());
  const double original = scaling.positive("original_max_position_embeddings", config.max_positions);
  const auto pair_with_turns = [&](double turns) {
    return width * std::log(original / (2 * std::numbers::pi * turns)) / (2 * std::log(config.rope_base));
  };
  // MLX knows neither of these two, so a model with them would run differently there.
  scaling.require_flag("truncate", true);
  const auto magnitude = [&](double weight) { return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1; };
  if (std::abs(scaling.positive("attention_factor", magnitude(1)) - magnitude(1)) > 1e-4) {
    scaling.refuse("attention_factor", "absent, or 0.1 ln(factor) + 1");
  }
  const double first = std::max(std::floor(pair_with_turns(scaling.positive("beta_fast", 32))), 0.0);
  const double last = std::min(std::ceil(pair_with_turns(scaling.positive("beta_slow", 1))), width - 1);
  for (size_t i = 0; i < frequencies.size(); ++i) {
    const double slowed = std::clamp((static_cast<double>(i) - first) / (last == first ? 1e-3 : last - first), 0., 1.);
    frequencies[i] *= 1 - slowed + slowed / factor;
  }
  const bool weighted = scaling.find("mscale") && scaling.find("mscale_all_dim");
  config.rope_magnitude = static_cast<float>(
      weighted ? magnitude(scaling.positive("mscale")) / magnitude(scaling.positive("mscale_all_dim")) : magnitude(1));
}

void parse_rope(const ConfigFields& fields, ModelConfig& config) {
  // transformers 5 nests everything under rope_parameters; before it, rope_theta stood beside rope_scaling.
  const ConfigFields nested = fields.object("rope_parameters");
  const ConfigFields scaling = fields.find("rope_scaling") ? fields.object("rope_scaling") : nested;
  const auto holder = [&](const char* key) -> const ConfigFields& {
    return scaling.find(key) ? scaling : nested.find(key) ? nested : fields;
  };
  config.rope_base = holder("rope_theta").positive("rope_theta", 10'000);
  if (config.rope_base <= 1) holder("rope_theta").refuse("rope_theta", "above 1");
  constexpr const char* kFraction = "partial_rotary_factor";
  config.rope_fraction = holder(kFraction).positive(kFraction, config.attention_gate ? 0.25 : 1);
  if (!config.attention_gate && config.rope_fraction != 1) holder(kFraction).refuse(kFraction, "1 for this model_type");
  const int width = config.rope_fraction > 1 ? 0 : static_cast<int>(config.head_dim * config.rope_fraction);
  if (width == 0 || width % 2 != 0) {
    fields.refuse("head_dim", "such that partial_rotary_factor leaves an even number of dimensions to rotate");
  }
  fields.require_flag("rope_traditional", false);

  std::vector<double> frequencies(width / 2);
  for (int i = 0; i < width / 2; ++i) frequencies[i] = std::pow(config.rope_base, -2.0 * i / width);
  const char* type_key = scaling.find("rope_type") ? "rope_type" : "type";
  const std::string type = scaling.text(type_key, "default");
  if (type == "linear") {
    for (double& frequency : frequencies) frequency /= scaling.positive("factor");
  } else if (type == "llama3") {
    apply_llama3_scaling(scaling, frequencies);
  } else if (type == "yarn") {
    apply_yarn_scaling(scaling, frequencies, config);
  } else if (type != "default" && type != "mrope") {
    scaling.refuse(type_key, "default, linear, llama3 or yarn");
  }
  for (const double frequency : frequencies) config.rope_frequencies.push_back(static_cast<float>(frequency));
}

void parse_attention(const ConfigFields& fields, ModelConfig& config) {
  const std::string& type = config.model_type;
  config.attention_gate = config.shifted_norms;
  if (config.attention_gate) fields.require_flag("attn_output_gate", true);
  fields.require_flag("use_sliding_window", false);
  config.heads = fields.size("num_attention_heads", kMaxHeads);
  config.kv_heads = fields.size("num_key_value_heads", kMaxHeads, config.heads);
  if (config.heads % config.kv_heads != 0) fields.refuse("num_key_value_heads", "a divisor of num_attention_heads");
  const int usual_head_dim = config.attention_gate ? 256 : type == "qwen3" ? 128 : config.hidden / config.heads;
  config.head_dim = fields.size("head_dim", kMaxHeadDim, usual_head_dim);
  config.qk_norm = type.starts_with("qwen3");
  config.attention_out_bias = type != "qwen2" && fields.flag("attention_bias", false);
  config.qkv_bias = type == "qwen2" || config.attention_out_bias;
  parse_rope(fields, config);
}

void parse_mixer_kinds(const ConfigFields& fields, ModelConfig& config) {
  const bool hybrid = config.shifted_norms;
  if (const Json* kinds = fields.find("layer_types")) {
    if (!kinds->is_array() || kinds->size() != config.layers.size()) {
      fields.refuse("layer_types", "a list with one entry for each of num_hidden_layers");
    }
    for (size_t i = 0; i < kinds->size(); ++i) {
      config.layers[i].delta_net = hybrid && (*kinds)[i] == "linear_attention";
      if (!config.layers[i].delta_net && (*kinds)[i] != "full_attention") {
        fields.refuse("layer_types", hybrid ? "only full_attention and linear_attention" : "only full_attention");
      }
    }
  } else if (hybrid) {
    const int interval = fields.size("full_attention_interval", kMaxLayers + 1, 4);
    for (int i = 0; i < config.layer_count(); ++i) config.layers[i].delta_net = (i + 1) % interval != 0;
  }
  if (!hybrid) return;
  config.delta_key_heads = fields.size("linear_num_key_heads", kMaxHeads, 16);
  config.delta_value_heads = fields.size("linear_num_value_heads", kMaxHeads, 32);
  if (config.delta_value_heads % config.delta_key_heads != 0) {
    fields.refuse("linear_num_value_heads", "a multiple of linear_num_key_heads");
  }
  config.delta_key_dim = fields.size("linear_key_head_dim", kMaxHeadDim, 128);
  config.delta_value_dim = fields.size("linear_value_head_dim", kMaxHeadDim, 128);
  config.conv_width = fields.size("linear_conv_kernel_dim", kMaxConvWidth, 4, 2);
}

void parse_feed_forward(const ConfigFields& fields, ModelConfig& config) {
  const std::string activation = fields.text("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") fields.refuse("hidden_act", "silu, the only one implemented");
  if (config.model_type.ends_with("_moe")) {
    config.experts = fields.size(fields.find("num_local_experts") ? "num_local_experts" : "num_experts", kMaxExperts);
    config.top_k = fields.size("num_experts_per_tok", config.experts);
    config.expert_width = fields.size("moe_intermediate_size", kMaxWidth);
    for (LayerKind& layer : config.layers) layer.experts = true;
  }
  if (config.model_type == "qwen3_5_moe") {
    config.shared_expert_width = fields.size("shared_expert_intermediate_size", kMaxWidth);
    config.renormalize_routes = true;
  } else if (config.model_type == "qwen3_moe") {
    config.renormalize_routes = fields.flag("norm_topk_prob", false);
    const int step = fields.size("decoder_sparse_step", kMaxLayers + 1, 1);
    for (int i = 0; i < config.layer_count(); ++i) config.layers[i].experts = (i + 1) % step == 0;
    for (const int dense : fields.indices("mlp_only_layers")) {
      if (dense < config.layer_count()) config.layers[dense].experts = false;
    }
  }
  if (!std::ranges::all_of(config.layers, &LayerKind::experts)) {
    config.mlp_width = fields.size("intermediate_size", kMaxWidth);
    config.mlp_bias = config.model_type == "llama" && fields.flag("mlp_bias", false);
  }
}

std::string parse_model_type(const ConfigFields& fields) {
  std::string type = fields.text("model_type", "");
  if (type == "qwen3_5_text" || type == "qwen3_5_moe_text") type.resize(type.rfind('_'));
  for (const char* known : {"qwen3_5_moe", "qwen3_5", "qwen3_moe", "qwen3", "qwen2", "llama"}) {
    if (type == known) return type;
  }
  fields.refuse("model_type", "one of the supported qwen3_5_moe, qwen3_5, qwen3_moe, qwen3, qwen2 and llama");
}

}  // namespace

const Json& text_fields(const Json& config) {
  const auto nested = config.find("text_config");
  return nested != config.end() && nested->is_object() ? *nested : config;
}

ModelConfig parse_model_config(const Json& json, std::string_view name) {
  if (!json.is_object()) fail(ErrorKind::kInput, "{} is not a JSON object; give a model's config.json", name);
  const ConfigFields outer(json, name), fields(text_fields(json), name);
  ModelConfig config;
  config.model_type = parse_model_type(outer);
  config.shifted_norms = config.model_type.starts_with("qwen3_5");
  config.hidden = fields.size("hidden_size", kMaxHidden);
  config.vocab = fields.size("vocab_size", kMaxVocab);
  config.max_positions =
      fields.size("max_position_embeddings", kMaxPositions, config.model_type == "llama" ? 2048 : 32'768);
  config.norm_epsilon = static_cast<float>(fields.positive("rms_norm_eps", 1e-6));
  config.tied_embeddings = outer.flag("tie_word_embeddings", false) || fields.flag("tie_word_embeddings", false);
  config.layers.resize(fields.size("num_hidden_layers", kMaxLayers));
  for (const ConfigFields* holder : {&outer, &fields}) {
    const std::vector<int> tokens = holder->indices("eos_token_id");
    if (tokens.size() > 1024) holder->refuse("eos_token_id", "at most 1024 ids");
    for (const Token token : tokens) {
      if (std::ranges::count(config.eos_tokens, token) == 0) config.eos_tokens.push_back(token);
    }
  }
  parse_attention(fields, config);
  parse_mixer_kinds(fields, config);
  parse_feed_forward(fields, config);
  return config;
}

}  // namespace bitsmith
