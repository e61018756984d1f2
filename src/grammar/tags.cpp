#include "grammar/tags.h"

#include <nlohmann/json.hpp>

namespace bitsmith::tags {

namespace {

Json combine(const char* type, std::vector<Json> parts) {
  if (parts.empty()) return text("");
  if (parts.size() == 1) return std::move(parts[0]);
  return {{"type", type}, {"elements", std::move(parts)}};
}

}  // namespace

Json text(std::string_view value) { return {{"type", "const_string"}, {"value", value}}; }
Json ebnf(std::string_view grammar) { return {{"type", "grammar"}, {"grammar", grammar}}; }
// As one automaton. The tag of this name would make a rule of each repeat, which is slow to match.
Json regex(std::string_view pattern) { return ebnf("root ::= Regex(" + dump_json(pattern) + ")"); }
Json any_text(const std::vector<std::string_view>& excluded) { return {{"type", "any_text"}, {"excludes", excluded}}; }

Json sequence(std::vector<Json> parts) { return combine("sequence", std::move(parts)); }
Json one_of(std::vector<Json> options) { return combine("or", std::move(options)); }
Json optional(Json part) { return {{"type", "optional"}, {"content", std::move(part)}}; }
Json any_number_of(Json part) { return {{"type", "star"}, {"content", std::move(part)}}; }

Json text_with(const std::vector<std::string_view>& openings, const Json& then, bool loops,
               const std::vector<std::string_view>& excluded) {
  Json rules = Json::array();
  for (const std::string_view opening : openings) rules.push_back(Json::array({opening, then}));
  return {{"type", "dispatch"}, {"rules", std::move(rules)}, {"loop", loops}, {"excludes", excluded}};
}

}  // namespace bitsmith::tags
