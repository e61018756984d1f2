#include "grammar/call_arguments.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "base/strings.h"
#include "grammar/pattern.h"
#include "grammar/tags.h"
#include "grammar/value_grammar.h"
#include "text/tool_calls.h"

namespace bitsmith {

namespace {

// What the reply's parser would not take for a part of a string that has no escapes.
std::vector<std::string> raw_string_ends(const ToolSyntax& syntax) {
  if (!syntax.quote.empty()) return {std::string(syntax.quote)};
  if (const InvokeTags* invoke = syntax.invoke) {
    std::vector<std::string> ends{std::string(invoke->parameter_close), std::string(invoke->parameter_open),
                                  std::string(invoke->close)};
    if (syntax.channels == nullptr) ends.emplace_back(syntax.close);
    if (syntax.channels != nullptr) ends.insert(ends.end(), syntax.channels->ends.begin(), syntax.channels->ends.end());
    return ends;
  }
  const bool has_value_tags = !syntax.value_open.empty();
  return {std::string(has_value_tags ? kValueClose : kParameterClose),
          std::string(has_value_tags ? syntax.value_open : syntax.key_open), std::string(syntax.close)};
}

void collect_types(const Json& schema, std::set<std::string>& types) {
  for (const Json& option : member_or_null(schema, "anyOf")) collect_types(option, types);
  for (const Json& listed : member_or_null(schema, "enum")) types.insert(listed.type_name());
  if (schema.contains("type")) types.insert(schema["type"] == "integer" ? "number" : schema["type"].get<std::string>());
}

// The texts without quotes that the reply's parser would not take for a value of one of these types. Null is left out,
// since any null is valid.
std::string unmistakable_strings(const std::set<std::string>& types) {
  std::string pattern;
  for (const auto& [type, look] : {std::pair("number", R"(-?\d+(\.\d+)?([eE][+-]?\d+)?)"),
                                   {"array", R"(\[[\s\S]*\])"},
                                   {"object", R"(\{[\s\S]*\})"},
                                   {"boolean", "[Tt]rue|[Ff]alse"}}) {
    if (types.contains(type)) pattern += (pattern.empty() ? "" : "|") + std::string(look);
  }
  return pattern.empty() ? pattern : R"(^(?![ \t\r\n]*()" + pattern + R"()[ \t\r\n]*$))";
}

// Arguments that stand one by one, each between tags or after its name. XGrammar has styles for the tags, but they
// allow spaces around a value, which would become part of a string.
class ArgumentList {
 public:
  ArgumentList(const ToolSyntax& syntax, const Json& definitions, const SchemaOptions& options, SchemaSet& set)
      : syntax_(syntax), definitions_(definitions), options_(options), set_(set) {}

  Json of(const Json& object) const {
    if (object.contains("anyOf")) {
      std::vector<Json> options;
      for (const Json& option : object["anyOf"]) options.push_back(of(option));
      return tags::one_of(std::move(options));
    }
    if (object.contains("enum") || object.contains("minProperties") || object.contains("maxProperties") ||
        object.contains("propertyNames")) {
      throw Unenforceable(
          "enum, const, propertyNames, minProperties and maxProperties cannot apply to the arguments as a whole");
    }
    return object.contains("properties") ? listed(object) : unlisted(member_or_null(object, "additionalProperties"));
  }

 private:
  Json after_another(const Json& argument) const {
    return syntax_.keyword_arguments ? tags::sequence({tags::text(", "), argument}) : argument;
  }

  Json unlisted(const Json& schema) const {
    if (schema == false) return tags::text("");
    const Json one = argument(tags::regex("[A-Za-z_][A-Za-z0-9_.-]*"), schema.is_null() ? Json::object() : schema);
    return tags::optional(tags::sequence({one, tags::any_number_of(after_another(one))}));
  }

  // In the schema's order.
  Json listed(const Json& object) const {
    std::vector<Json> all, later;
    std::optional<size_t> first_required;
    for (const auto& [name, schema] : object["properties"].items()) {
      if (name.empty() ||
          name.find_first_of(syntax_.keyword_arguments ? "=:,(){}[]\"' \n" : "<>\n") != std::string::npos) {
        throw Unenforceable(fmt::format("this model's calls cannot have an argument named '{:.100}'", name));
      }
      const bool required = std::ranges::count(member_or_null(object, "required"), Json(name)) > 0;
      if (required && !first_required) first_required = all.size();
      all.push_back(argument(tags::text(name), schema));
      later.push_back(required ? after_another(all.back()) : tags::optional(after_another(all.back())));
    }
    if (!syntax_.keyword_arguments) return tags::sequence(std::move(later));
    // The first that is written has no comma before it.
    Json start = all[0];
    const size_t last_start = first_required.value_or(all.size() - 1);
    for (size_t i = 1; i <= last_start; ++i)
      start = tags::one_of({tags::sequence({std::move(start), later[i]}), all[i]});
    later.erase(later.begin(), later.begin() + static_cast<int64_t>(last_start) + 1);
    later.insert(later.begin(), first_required ? std::move(start) : tags::optional(std::move(start)));
    return tags::sequence(std::move(later));
  }

  Json argument(const Json& name, const Json& schema) const {
    if (syntax_.keyword_arguments) return tags::sequence({name, tags::text("="), json_value(schema)});
    if (syntax_.invoke != nullptr) {
      return tags::sequence({tags::text(syntax_.key_open), name, tags::text(kInvokeNameEnd),
                             raw_value(schema, syntax_.invoke->parameter_close), tags::text("\n")});
    }
    if (syntax_.value_open.empty()) {
      return tags::sequence({tags::text(syntax_.key_open), name, tags::text(">\n"),
                             raw_value(schema, fmt::format("\n{}", kParameterClose)), tags::text("\n")});
    }
    const Json newline = tags::optional(tags::text("\n"));
    return tags::sequence({tags::text(syntax_.key_open), name, tags::text(kKeyClose), newline,
                           tags::text(syntax_.value_open), raw_value(schema, kValueClose), newline});
  }

  // Each value is compiled by itself, with its own copy of what it refers to.
  Json json_value(const Json& schema) const { return tags::ebnf(value_grammar(schema, definitions_, options_, set_)); }

  // With its closing tag. A string stands as it is, and anything else as JSON.
  Json raw_value(const Json& schema, std::string_view close, std::set<std::string> types = {}) const {
    collect_types(schema, types);
    const auto closed = [&](const Json& value) { return tags::sequence({value, tags::text(close)}); };
    std::vector<Json> options;
    for (const Json& option : member_or_null(schema, "anyOf")) options.push_back(raw_value(option, close, types));
    if (!options.empty()) return tags::one_of(std::move(options));
    for (const Json& listed : member_or_null(schema, "enum")) {
      const std::string text = listed.is_string() ? listed.get<std::string>() : dump_json(listed);
      if (std::ranges::any_of(options_.raw_ends, [&](const std::string& end) { return contains(text, end); })) {
        throw Unenforceable("enum or const has a tag that would end the argument");
      }
      if (const auto read = try_parse_json(text);
          listed.is_string() && read && !read->is_string() && types.contains(read->type_name())) {
        throw Unenforceable("enum or const has a string that would be read back as a value of another type");
      }
      options.push_back(tags::text(text));
    }
    if (!options.empty()) return closed(tags::one_of(std::move(options)));
    if (!schema.empty() && member_or_null(schema, "type") != "string") return closed(json_value(schema));
    Json string = schema;
    if (const std::string pattern = unmistakable_strings(types);
        !pattern.empty() && options_.exact && !schema.empty()) {
      const Automaton texts = schema.contains("automaton") ? set_.automata[schema["automaton"].get<size_t>()]
                                                           : texts_without(options_.raw_ends);
      string["automaton"] = set_.automata.size();
      set_.automata.push_back(intersection(texts, pattern_automaton(pattern)));
      if (set_.automata.back().states.empty())
        throw Unenforceable("pattern has only strings that would be read back as values of another type");
    }
    return closed(tags::ebnf(raw_string_grammar(string, options_, set_)));
  }

  const ToolSyntax& syntax_;
  const Json& definitions_;
  const SchemaOptions& options_;
  SchemaSet& set_;
};

}  // namespace

Json arguments_tag(const Json& parameters, const ToolSyntax& syntax, SchemaOptions options, SchemaSet& set) {
  options.of_arguments = true;
  options.raw_arguments = !syntax.key_open.empty();
  options.quote = syntax.quote;
  options.raw_ends = raw_string_ends(syntax);
  Json object =
      parameters.is_null() || parameters == Json::object() ? Json{{"properties", Json::object()}} : parameters;
  if (!object.is_object() || (object.contains("type") && object["type"] != "object" && options.exact)) {
    fail(ErrorKind::kInput, R"({} must be a schema of type "object")", options.name);
  }
  object["type"] = "object";
  const NarrowSchema narrow = narrow_schema(object, options, set);
  if (!options.raw_arguments && !syntax.keyword_arguments) {
    return tags::ebnf(value_grammar(narrow.top, narrow.definitions, options, set));
  }
  const ArgumentList list(syntax, narrow.definitions, options, set);
  try {
    return list.of(narrow.top);
  } catch (const Unenforceable& reason) {
    if (options.exact) fail(ErrorKind::kInput, "{} cannot be enforced: {}", options.name, reason.what());
    return list.of(Json::object());
  }
}

}  // namespace bitsmith
