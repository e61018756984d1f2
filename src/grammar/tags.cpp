#include "grammar/tags.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

namespace bitsmith::tags {

namespace {

// Room to indent. With no limit, a model that may not write what it wants can write spaces for ever.
constexpr int kMaxSpacesInJson = 24;

Json ebnf(const std::string& grammar) { return {{"type", "grammar"}, {"grammar", grammar}}; }

Json combine(const char* type, std::vector<Json> parts) {
  if (parts.empty()) return text("");
  if (parts.size() == 1) return std::move(parts[0]);
  return {{"type", type}, {"elements", std::move(parts)}};
}

}  // namespace

Json text(std::string_view value) { return {{"type", "const_string"}, {"value", value}}; }
// As one automaton. The tag of this name would make a rule of each repeat, which is slow to match.
Json regex(std::string_view pattern) { return ebnf("root ::= Regex(" + dump_json(pattern) + ")"); }
Json any_text(const std::vector<std::string_view>& excluded) { return {{"type", "any_text"}, {"excludes", excluded}}; }

Json counted_text(int64_t least, int64_t most, std::string_view end) {
  return ebnf(fmt::format(R"(root ::= [^\0-\x1f<]{{{},{}}} {})", least, most, dump_json(end)));
}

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

std::string mend_counted_strings(std::string_view ebnf) {
  constexpr std::string_view kLoose = R"([^\"\\\r\n])", kPlain = R"([^\0-\x1f\"\\])", kOpenCount = R"(, -1} "\"")";
  std::string mended;
  for (size_t start = 0, end = 0; start < ebnf.size(); start = end) {
    end = std::min(ebnf.find('\n', start), ebnf.size() - 1) + 1;
    std::string rule(ebnf.substr(start, end - start));
    for (size_t at = 0; (at = rule.find(kLoose)) != std::string::npos;) rule.replace(at, kLoose.size(), kPlain);
    // "\"" NAME{LEAST, -1} "\"": with no upper bound there is no need to count, so escapes can come back.
    for (size_t at = 0; (at = rule.find(kOpenCount, at)) != std::string::npos; ++at) {
      const size_t brace = rule.rfind('{', at), name = rule.rfind(' ', brace) + 1;
      const std::string pattern = fmt::format(R"(({0}|\\["\\/bfnrt]){{{1}}}({0}|\\["\\/bfnrt])*)", R"([^\x00-\x1f"\\])",
                                              rule.substr(brace + 1, at - brace - 1));
      rule.replace(name, rule.find('}', at) + 1 - name, "Regex(" + dump_json(pattern) + ")");
    }
    mended += rule;
  }
  return mended;
}

}  // namespace bitsmith::tags
