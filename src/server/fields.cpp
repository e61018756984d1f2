#include "server/fields.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "server/api_error.h"

namespace bitsmith {

Fields Fields::nested(std::string_view name) {
  static const Json absent = Json::object();
  const Json* inner = object(name);
  return Fields(inner != nullptr ? *inner : absent, fmt::format("{}{}.", prefix_, name));
}

void Fields::for_each(std::string_view name, FunctionRef<void(Fields&)> visit) {
  const Json* items = array(name);
  for (size_t i = 0; items != nullptr && i < items->size(); ++i) {
    const std::string place = fmt::format("{}[{}]", name, i);
    if (!(*items)[i].is_object()) refuse(place, "must be an object");
    Fields item((*items)[i], prefix_ + place + ".");
    visit(item);
  }
}

const Json* Fields::find(std::string_view name) {
  const auto found = object_.find(known_.emplace_back(name));
  return found == object_.end() || found->is_null() ? nullptr : &*found;
}

const Json* Fields::find_typed(std::string_view name, std::string_view type) {
  const Json* value = find(name);
  if (value != nullptr && value->type_name() != type) {
    refuse(name, fmt::format("must be of type {}, not {}", type, value->type_name()));
  }
  return value;
}

const Json* Fields::object(std::string_view name) { return find_typed(name, "object"); }

const Json* Fields::array(std::string_view name) { return find_typed(name, "array"); }

std::optional<bool> Fields::boolean(std::string_view name) {
  const Json* value = find_typed(name, "boolean");
  return value == nullptr ? std::nullopt : std::optional(value->get<bool>());
}

std::optional<std::string> Fields::text(std::string_view name) {
  const Json* value = find_typed(name, "string");
  return value == nullptr ? std::nullopt : std::optional(value->get<std::string>());
}

std::string Fields::required_text(std::string_view name) {
  std::string value = text(name).value_or("");
  if (value.empty()) refuse(name, "is missing");
  return value;
}

std::optional<std::string> Fields::one_of(std::string_view name, std::span<const std::string_view> choices) {
  std::optional<std::string> value = text(name);
  if (value && std::ranges::count(choices, *value) == 0) {
    refuse(name, fmt::format("is {}, which is not supported; give one of: {}", dump_json(value->substr(0, 40)),
                             fmt::join(choices, ", ")));
  }
  return value;
}

std::optional<double> Fields::number(std::string_view name, double low, double high) {
  const Json* value = find_typed(name, "number");
  if (value == nullptr) return std::nullopt;
  const auto number = value->get<double>();
  if (number < low || number > high) refuse(name, fmt::format("is {}; give a value from {} to {}", number, low, high));
  return number;
}

std::optional<int64_t> Fields::integer(std::string_view name, int64_t low, int64_t high) {
  const Json* value = find_typed(name, "number");
  if (value == nullptr) return std::nullopt;
  const auto number = value->get<double>();
  const bool whole = value->is_number_float() ? number == std::floor(number) && std::abs(number) < 0x1p53
                                              : !value->is_number_unsigned() || value->get<uint64_t>() <= INT64_MAX;
  if (!whole || value->get<int64_t>() < low || value->get<int64_t>() > high) {
    refuse(name, fmt::format("is {}; give a whole number from {} to {}", dump_json(*value), low, high));
  }
  return value->get<int64_t>();
}

void Fields::allow_only(std::string_view name, std::string_view allowed) {
  const Json* value = find(name);
  if (value == nullptr) return;
  const Json values = parse_json(allowed, name);
  if (std::find(values.begin(), values.end(), *value) != values.end()) return;
  refuse(name, fmt::format("is not supported with this value; leave it out, or give {}", dump_json(values.front())));
}

void Fields::forbid(std::string_view name, std::string_view advice) {
  const Json* value = find(name);
  if (value != nullptr && !value->empty()) refuse(name, fmt::format("is not supported; {}", advice));
}

void Fields::skip(std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) known_.emplace_back(name);
}

std::vector<std::string> Fields::unread() const {
  std::vector<std::string> names;
  for (auto field = object_.begin(); field != object_.end(); ++field) {
    if (!field->is_null() && std::ranges::find(known_, field.key()) == known_.end()) names.push_back(field.key());
  }
  return names;
}

void Fields::refuse(std::string_view name, std::string_view reason) const {
  const std::string param = prefix_ + std::string(name);
  throw ApiError(400, fmt::format("'{}' {}", param, reason), param);
}

}  // namespace bitsmith
