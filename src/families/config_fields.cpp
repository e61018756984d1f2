#include "families/config_fields.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace bitsmith {

namespace {

const Json* value_in(const Json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

bool is_nested(const Json& config) { return config.contains("text_config") && config["text_config"].is_object(); }

}  // namespace

ConfigFields::ConfigFields(const Json& object, std::string_view file, std::string_view defaults)
    : object_(&object), file_(file) {
  if (!defaults.empty()) defaults_ = std::make_shared<const Json>(parse_json(defaults, "the defaults"));
}

bool ConfigFields::given(const char* key) const { return value_in(*object_, key) != nullptr; }

bool ConfigFields::is_null(const char* key) const { return object_->contains(key) && !given(key); }

const Json* ConfigFields::find(const char* key) const {
  const Json* value = value_in(*object_, key);
  return value == nullptr && defaults_ ? value_in(*defaults_, key) : value;
}

void ConfigFields::refuse(const char* key, std::string_view wanted) const {
  const Json* value = find(key);
  fail(ErrorKind::kInput, "{}: {} is {}; it must be {}", file_, key,
       value ? dump_json(*value).substr(0, 80) : "missing", wanted);
}

int ConfigFields::size(const char* key, int most, std::optional<int> fallback, int least) const {
  const Json* value = find(key);
  double number = fallback.value_or(-1);
  if (value) number = value->is_number() ? value->get<double>() : -1;
  if (number < least || number > most || number != std::floor(number)) {
    refuse(key, fmt::format("a whole number from {} to {}", least, most));
  }
  return static_cast<int>(number);
}

double ConfigFields::positive(const char* key, std::optional<double> fallback) const {
  const Json* value = find(key);
  if (!value && fallback) return *fallback;
  const double number = value && value->is_number() ? value->get<double>() : 0;
  if (!(number >= 1e-20 && number <= 1e20)) refuse(key, "a positive number");
  return number;
}

bool ConfigFields::flag(const char* key, bool fallback) const {
  const Json* value = find(key);
  if (value && !value->is_boolean()) refuse(key, "true or false");
  return value ? value->get<bool>() : fallback;
}

std::string ConfigFields::text(const char* key, const std::string& fallback) const {
  const Json* value = find(key);
  if (value && !value->is_string()) refuse(key, "a string");
  return value ? value->get<std::string>() : fallback;
}

ConfigFields ConfigFields::object(const char* key) const {
  static const Json empty = Json::object();
  const Json* value = value_in(*object_, key);
  if (value && !value->is_object()) refuse(key, "an object");
  return {value ? *value : empty, file_};
}

std::vector<int> ConfigFields::indices(const char* key) const {
  std::vector<int> result;
  const Json* value = find(key);
  if (!value) return result;
  if (value->is_object()) refuse(key, "a list of whole numbers");
  for (const Json& item : *value) {
    if (!item.is_number_integer() || item.get<double>() < 0 || item.get<double>() > kMaxVocab) {
      refuse(key, fmt::format("whole numbers from 0 to {}", kMaxVocab));
    }
    result.push_back(item.get<int>());
  }
  return result;
}

void ConfigFields::add_defaults(Json& out) const {
  if (!defaults_) return;
  for (const auto& item : defaults_->items()) {
    if (!object_->contains(item.key())) out[item.key()] = item.value();
  }
}

void ConfigFields::require_text(const char* key, const std::string& wanted) const {
  if (text(key, wanted) != wanted) refuse(key, wanted + ", the only form implemented");
}

void ConfigFields::require_flag(const char* key, bool wanted) const {
  if (flag(key, wanted) != wanted) refuse(key, fmt::format("{}, the only form implemented", wanted));
}

const Json& text_fields(const Json& config) { return is_nested(config) ? config["text_config"] : config; }
Json& text_fields(Json& config) { return is_nested(config) ? config["text_config"] : config; }

}  // namespace bitsmith
