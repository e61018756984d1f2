#include "adapter/lora.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>
#include <nlohmann/json.hpp>
#include <regex>

#include "base/error.h"
#include "format/torch_file.h"

namespace bitsmith {

namespace {

constexpr const char* kLoraConfigName = "adapter_config.json";
constexpr const char* kPeftWeightsName = "adapter_model.safetensors";
constexpr const char* kMlxWeightsName = "adapters.safetensors";
constexpr size_t kMaxNameLength = 512;

[[noreturn]] void refuse_kind(const fs::path& folder, std::string_view kind) {
  fail(ErrorKind::kInput,
       "--adapter {}: {} is not implemented; merge it with PEFT's merge_and_unload or mlx_lm.fuse, and give the result "
       "as the source",
       folder.string(), kind);
}

fs::path find_adapter_weights(const fs::path& folder) {
  if (!fs::is_regular_file(folder / kLoraConfigName)) {
    fail(ErrorKind::kInput, "--adapter {}: there is no {} in it; give the folder that PEFT or mlx-lm saved",
         folder.string(), kLoraConfigName);
  }
  const bool peft = read_json(folder / kLoraConfigName).contains("peft_type");
  fs::path path = folder / (peft ? kPeftWeightsName : kMlxWeightsName);
  if (fs::is_regular_file(path)) return path;
  if (peft && fs::is_regular_file(folder / "adapter_model.bin")) return folder / "adapter_model.bin";
  fail(ErrorKind::kInput, "--adapter {}: there is no {} in it; give the folder that PEFT or mlx-lm saved",
       folder.string(), path.filename().string());
}

bool is_set(const Json& config, const char* key) {
  return config.contains(key) && config[key] != false && !config[key].empty();
}

double finite_number(const Json& value, const fs::path& folder, std::string_view key) {
  if (value.is_number() && std::isfinite(value.get<double>())) return value.get<double>();
  fail(ErrorKind::kInput, "{}: {} must be a number; save the adapter again", (folder / kLoraConfigName).string(), key);
}

bool remove_suffix(std::string& text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return false;
  text.resize(text.size() - suffix.size());
  return true;
}

// PEFT adds a part to a module's path each time that it wraps it.
std::string without_peft_layers(std::string name) {
  constexpr std::string_view kOuter = "base_model.model.";
  if (name.starts_with(kOuter)) name.erase(0, kOuter.size());
  for (const std::string_view inner : {".base_layer", ".modules_to_save"}) {
    for (size_t place = 0; (place = name.find(inner, place)) != std::string::npos;) name.erase(place, inner.size());
  }
  return name;
}

// As PEFT's get_pattern_key.
bool matches_module(const std::string& pattern, const std::string& key) {
  if (pattern.find_first_of("\\^$*+?()[]{}|") == std::string::npos) {
    return key == pattern || key.ends_with("." + pattern);
  }
  return std::regex_match(key, std::regex("(.*\\.)?(" + pattern + ")"));
}

// That of a convolution has a row for each filter.
Factor whole_factor(const StoredTensor& tensor) {
  const int64_t cols = tensor.elements() / tensor.shape[0];
  return {&tensor, tensor.shape[0], cols, 0, cols};
}

}  // namespace

Lora::Lora(const fs::path& folder)
    : folder_(folder),
      weights_path_(find_adapter_weights(folder)),
      is_peft_(weights_path_.filename() != kMlxWeightsName) {
  const Json config = read_json(folder / kLoraConfigName);
  is_peft_ ? read_peft_config(config) : read_mlx_config(config);
  stored_ = map_weight_file(weights_path_, mappings_);
  sort_tensors();
}

void Lora::read_peft_config(const Json& config) {
  if (config["peft_type"] != "LORA") refuse_kind(folder_, fmt::format("peft_type {}", dump_json(config["peft_type"])));
  if (is_set(config, "use_dora")) refuse_kind(folder_, "DoRA (use_dora)");
  for (const char* key : {"lora_bias", "layer_replication", "alora_invocation_tokens", "use_qalora", "use_bdlora",
                          "trainable_token_indices", "arrow_config", "kasa_config", "monteclora_config"}) {
    if (is_set(config, key)) refuse_kind(folder_, key);
  }
  // The others, such as PiSSA, were trained on weights from which they had taken a part.
  const Json start = config.value("init_lora_weights", Json(true));
  if (start.is_string() && start != "gaussian" && start != "eva" && start != "orthogonal") {
    refuse_kind(folder_, fmt::format("init_lora_weights {}", dump_json(start)));
  }
  alpha_ = finite_number(config.value("lora_alpha", Json(8)), folder_, "lora_alpha");
  rank_stabilized_ = is_set(config, "use_rslora");
  const Json patterns = config.value("alpha_pattern", Json()), parameters = config.value("target_parameters", Json());
  for (const auto& [pattern, alpha] : patterns.items()) {
    alpha_patterns_.emplace_back(pattern, finite_number(alpha, folder_, "each value of alpha_pattern"));
  }
  for (const Json& name : parameters) {
    if (name.is_string()) target_parameters_.push_back(name.get<std::string>());
  }
  const Json version = config.value("peft_version", Json());
  const std::string release = version.is_string() ? version.get<std::string>() : "0.0";
  predates_expert_swap_ = release.starts_with("0.") && std::strtol(release.c_str() + 2, nullptr, 10) < 19;
  keeps_tie_ = is_set(config, "ensure_weight_tying");
  read_expert_layouts(config);
}

// Unsloth records the order in which it trained them: at the top, in a record of its own, and there by parameter.
void Lora::read_expert_layouts(const Json& config) {
  const auto read = [&](const Json& holder, const std::string& parameter) {
    const auto refuse = [&](const char* key) {
      refuse_kind(folder_, fmt::format("{} {:.60}", key, dump_json(holder[key])));
    };
    if (is_set(holder, "lora_A_layout") && holder["lora_A_layout"] != "grouped_by_expert") refuse("lora_A_layout");
    if (!is_set(holder, "lora_B_layout")) return;
    const bool grouped = grouped_by_expert_[parameter] = holder["lora_B_layout"] == "grouped_by_expert";
    if (!grouped && holder["lora_B_layout"] != "rank_major") refuse("lora_B_layout");
  };
  grouped_by_expert_[""] = false;
  read(config, "");
  const Json record = config.value("unsloth_fused_expert_lora", Json());
  read(record, "");
  if (!record.contains("parameters")) return;
  for (const auto& [parameter, own] : record["parameters"].items()) read(own, parameter);
}

void Lora::read_mlx_config(const Json& config) {
  const Json::json_pointer scale("/lora_parameters/scale");
  const Json kind = config.is_object() ? config.value("fine_tune_type", Json("lora")) : Json("lora");
  if (kind == "dora" || is_set(config, "use_dora")) refuse_kind(folder_, "DoRA (fine_tune_type dora)");
  if (kind != "lora") refuse_kind(folder_, fmt::format("fine_tune_type {}", dump_json(kind)));
  alpha_ = finite_number(config.contains(scale) ? config[scale] : Json(), folder_, "lora_parameters.scale");
}

void Lora::sort_tensors() {
  std::map<std::string, Pair> by_path;
  for (const StoredTensor& tensor : stored_.tensors) {
    if (!is_float(tensor.type) || tensor.shape.empty() || tensor.elements() == 0 ||
        tensor.name.size() > kMaxNameLength) {
      refuse_kind(folder_, fmt::format("tensor {:.200} of type {} and shape {}", tensor.name, tensor.type_name,
                                       format_shape(tensor.shape)));
    }
    std::string path = tensor.name;
    // After resizing the embedding, PEFT saves a trained module under its inner names too.
    if (path.find(".original_module.") != std::string::npos) continue;
    if (remove_suffix(path, is_peft_ ? ".lora_A.weight" : ".lora_a") || remove_suffix(path, ".lora_embedding_A")) {
      by_path[path].a = &tensor;
    } else if (remove_suffix(path, is_peft_ ? ".lora_B.weight" : ".lora_b") ||
               remove_suffix(path, ".lora_embedding_B")) {
      by_path[path].b = &tensor;
    } else if (is_peft_ && path.find(".lora_") == std::string::npos) {
      saved_.push_back({without_peft_layers(path), &tensor, path.find(".base_layer.") != std::string::npos});
    } else {
      refuse_kind(folder_, fmt::format("the kind of adapter that has a tensor {}", tensor.name));
    }
  }
  for (auto& [path, pair] : by_path) {
    if (!pair.a || !pair.b) {
      fail(ErrorKind::kInput, "{}: {} lacks its other factor; save the adapter again", weights_path_.string(),
           (pair.a ? pair.a : pair.b)->name);
    }
    pair.module = without_peft_layers(path);
    pair.inner = path.find(".base_layer") != std::string::npos;
    pair.embedding = is_peft_ ? pair.a->name.ends_with("embedding_A") : path.find("embed_tokens") != std::string::npos;
    pairs_.push_back(pair);
  }
  if (stored_.tensors.empty()) {
    fail(ErrorKind::kInput, "{} holds no tensor; save the adapter again", weights_path_.string());
  }
}

bool Lora::targets(const Pair& pair, std::string_view parameter) const {
  const std::string path = fmt::format("{}.{}", pair.module, parameter);
  return std::ranges::any_of(target_parameters_,
                             [&](const std::string& name) { return path == name || path.ends_with("." + name); });
}

void Lora::release() const {
  for (const MappedFile& mapping : mappings_) release_mapped(mapping.bytes());
}

float Lora::scale_of(const std::string& key, int64_t rank) const {
  if (!is_peft_) return static_cast<float>(alpha_);
  double alpha = alpha_;
  for (const auto& [pattern, value] : alpha_patterns_) {
    try {
      if (pattern.size() <= kMaxNameLength && !matches_module(pattern, key)) continue;
      if (pattern.size() > kMaxNameLength) throw std::regex_error(std::regex_constants::error_complexity);
    } catch (const std::regex_error&) {
      refuse_kind(folder_, fmt::format("the alpha_pattern '{:.200}'", pattern));
    }
    alpha = value;
    break;
  }
  const auto divisor = static_cast<double>(rank);
  return static_cast<float>(alpha / (rank_stabilized_ ? std::sqrt(divisor) : divisor));
}

void Lora::refuse_shapes(const Pair& pair) const {
  fail(ErrorKind::kInput,
       "{}: the factors of {} have shapes {} and {}, which do not fit it; give the adapter's own base model",
       weights_path_.string(), pair.module, format_shape(pair.a->shape), format_shape(pair.b->shape));
}

LowRank Lora::update(const Pair& pair) const {
  if (pair.a->shape.size() < 2 || pair.b->shape.size() != pair.a->shape.size()) refuse_shapes(pair);
  const Factor a = whole_factor(*pair.a), b = whole_factor(*pair.b);
  LowRank result = is_peft_ ? LowRank{b, a} : LowRank{b.transposed(), a.transposed()};
  if (pair.embedding) result = transposed(result);
  if (result.left.cols != result.right.rows) refuse_shapes(pair);
  result.scale = scale_of(targets(pair, "weight") ? pair.module + ".weight" : pair.module, result.left.cols);
  return result;
}

LowRank Lora::expert_update(const Pair& pair, int64_t expert, int64_t count, std::string_view parameter) const {
  const Shape &a = pair.a->shape, &b = pair.b->shape;
  if (!is_peft_) {
    if (a.size() != 3 || b.size() != 3 || a[0] != count || b[0] != count || a[1] != b[2]) refuse_shapes(pair);
    return {{pair.b, b[1], b[2], expert * b[1] * b[2], b[2]},
            {pair.a, a[1], a[2], expert * a[1] * a[2], a[2]},
            scale_of(pair.module, a[1])};
  }

  if (a.size() != 2 || b.size() != 2 || a[0] != b[1] || a[0] % count != 0) refuse_shapes(pair);
  // A is [expert, rank, input], and PEFT's B is [output, rank, expert].
  const int64_t rank = a[0] / count;
  const auto own = grouped_by_expert_.find(parameter);
  const bool grouped = own != grouped_by_expert_.end() ? own->second : grouped_by_expert_.at("");
  return {grouped ? Factor{pair.b, b[0], rank, expert * rank, b[1]} : Factor{pair.b, b[0], rank, expert, b[1], count},
          {pair.a, rank, a[1], expert * rank * a[1], a[1]},
          scale_of(fmt::format("{}.{}", pair.module, parameter), rank)};
}

}  // namespace bitsmith
