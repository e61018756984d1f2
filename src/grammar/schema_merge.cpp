#include "grammar/schema_merge.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "grammar/schema.h"

namespace bitsmith {

namespace {

std::string type_of_value(const Json& value) {
  const bool whole = value.is_number() && value.get<double>() == std::floor(value.get<double>());
  return whole ? "integer" : value.type_name();
}

Json both_of(const Json& a, const Json& b) { return {{"allOf", Json::array({a, b})}}; }

// These mean "the rest", of what their own schema lists. After a merge they would cover less.
void check_rest(const Json& schema, const Json& other) {
  for (const char* rest : {"additionalProperties", "unevaluatedProperties"}) {
    if (!schema.contains(rest) || schema[rest] == true) continue;
    for (const auto& [name, property] : member_or_null(other, "properties").items()) {
      if (!member_or_null(schema, "properties").contains(name)) {
        throw Unenforceable(
            fmt::format("one part of allOf has {}, and another adds the property '{:.100}'", rest, name));
      }
    }
    if (other.contains("patternProperties")) throw Unenforceable(fmt::format("{} meets patternProperties", rest));
  }
  if (schema.contains("items") && schema["items"] != true &&
      member_or_null(other, "prefixItems").size() > member_or_null(schema, "prefixItems").size()) {
    throw Unenforceable("one part of allOf has items, and another prefixItems");
  }
}

void merge_keyword(const std::string& key, Json& value, const Json& other) {
  if (key == "required" && value.is_array() && other.is_array()) {
    value.insert(value.end(), other.begin(), other.end());
  } else if (key == "properties" && value.is_object() && other.is_object()) {
    for (const auto& [name, property] : other.items()) {
      value[name] = value.contains(name) ? both_of(value[name], property) : property;
    }
  } else if (key == "pattern") {
    if (!value.is_array()) value = Json::array({value});
    for (const Json& pattern : other) value.push_back(pattern);
  } else if (key == "items" && !value.is_array() && !other.is_array()) {
    value = both_of(value, other);
  } else if (value.is_number() && other.is_number() && (key.starts_with("min") || key == "exclusiveMinimum")) {
    value = std::max(value, other);
  } else if (value.is_number() && other.is_number() && (key.starts_with("max") || key == "exclusiveMaximum")) {
    value = std::min(value, other);
  } else {
    throw Unenforceable(fmt::format("parts that allOf, anyOf or $ref join each have their own {}", key));
  }
}

}  // namespace

bool is_assertion(const std::string& keyword) {
  static const std::set<std::string> assertions = {"$dynamicRef",
                                                   "$recursiveRef",
                                                   "$ref",
                                                   "additionalItems",
                                                   "additionalProperties",
                                                   "allOf",
                                                   "anyOf",
                                                   "const",
                                                   "contains",
                                                   "dependencies",
                                                   "dependentRequired",
                                                   "dependentSchemas",
                                                   "enum",
                                                   "exclusiveMaximum",
                                                   "exclusiveMinimum",
                                                   "format",
                                                   "if",
                                                   "items",
                                                   "maxItems",
                                                   "maxLength",
                                                   "maxProperties",
                                                   "maximum",
                                                   "minItems",
                                                   "minLength",
                                                   "minProperties",
                                                   "minimum",
                                                   "multipleOf",
                                                   "not",
                                                   "oneOf",
                                                   "pattern",
                                                   "patternProperties",
                                                   "prefixItems",
                                                   "properties",
                                                   "propertyNames",
                                                   "required",
                                                   "type",
                                                   "unevaluatedItems",
                                                   "unevaluatedProperties",
                                                   "uniqueItems"};
  return assertions.contains(keyword);
}

std::set<std::string> allowed_types(const Json& schema) {
  static const std::set<std::string> all = {"array", "boolean", "integer", "null", "number", "object", "string"};
  if (!schema.contains("type")) return all;
  std::set<std::string> types;
  for (const Json& type : schema["type"]) {
    if (!type.is_string() || !all.contains(type.get<std::string>())) {
      throw Unenforceable(fmt::format("{:.40} is not a type of JSON Schema", dump_json(type)));
    }
    types.insert(type.get<std::string>());
  }
  if (types.contains("number")) types.insert("integer");
  return types;
}

Json listed_values(const Json& schema) {
  if (!schema.contains("const") && !schema.contains("enum")) return nullptr;
  const Json& listed = member_or_null(schema, "enum");
  if (schema.contains("enum") && !listed.is_array()) throw Unenforceable("enum is not a list");
  const std::set<std::string> types = allowed_types(schema);
  Json values = Json::array();
  for (const Json& value : listed.is_null() ? Json::array({schema["const"]}) : listed) {
    if (types.contains(type_of_value(value)) && (!schema.contains("const") || value == schema["const"])) {
      values.push_back(value);
    }
  }
  return values;
}

void merge_schema(Json& schema, const Json& other) {
  if (member_or_null(other, "properties").size() + member_or_null(schema, "properties").size() >
      2 * size_t{kMaxSchemaProperties}) {
    throw Unenforceable(fmt::format("an object may have {} properties", kMaxSchemaProperties));
  }
  check_rest(schema, other);
  check_rest(other, schema);
  for (const auto& [key, value] : other.items()) {
    if (!is_assertion(key)) continue;
    if (!schema.contains(key)) {
      schema[key] = value;
    } else if (key == "type") {
      const std::set<std::string> ours = allowed_types(schema);
      Json common = Json::array();
      for (const std::string& type : allowed_types(other)) {
        if (ours.contains(type)) common.push_back(type);
      }
      schema[key] = std::move(common);
    } else if (schema[key] != value) {
      merge_keyword(key, schema[key], value);
    }
  }
}

}  // namespace bitsmith
