#include "grammar/tags.h"

#include <nlohmann/json.hpp>

namespace bitsmith::tags {

namespace {

// Room to indent. With no limit, a model that may not write what it wants can write spaces for ever.
constexpr int kMaxSpacesInJson = 24;

Json combine(const char* type, std::vector<Json> parts) {
  if (parts.empty()) return text("");
  if (parts.size() == 1) return std::move(parts[0]);
  return {{"type", type}, {"elements", std::move(parts)}};
}

}  // namespace

Json text(std::string_view value) { return {{"type", "const_string"}, {"value", value}}; }
Json regex(std::string_view pattern) { return {{"type", "regex"}, {"pattern", pattern}}; }
Json any_text(const std::vector<std::string_view>& excluded) { return {{"type", "any_text"}, {"excludes", excluded}}; }
Json sequence(std::vector<Json> parts) { return combine("sequence", std::move(parts)); }
Json one_of(std::vector<Json> options) { return combine("or", std::move(options)); }
Json optional(Json part) { return {{"type", "optional"}, {"content", std::move(part)}}; }
Json any_number_of(Json part) { return {{"type", "star"}, {"content", std::move(part)}}; }

Json value(Json schema, std::string_view style) {
  return {{"type", "json_schema"},
          {"json_schema", std::move(schema)},
          {"style", style},
          {"max_whitespace_cnt", kMaxSpacesInJson}};
}

Json text_with(const std::vector<std::string_view>& openings, const Json& then, bool loops,
               const std::vector<std::string_view>& excluded) {
  Json rules = Json::array();
  for (const std::string_view opening : openings) rules.push_back(Json::array({opening, then}));
  return {{"type", "dispatch"}, {"rules", std::move(rules)}, {"loop", loops}, {"excludes", excluded}};
}

}  // namespace bitsmith::tags
