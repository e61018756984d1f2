#include "grammar/call_arguments.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "grammar/schema_merge.h"
#include "grammar/tags.h"

namespace bitsmith {

namespace {

// Copies into `used` the definitions that the schema reaches.
void collect_definitions(const Json& schema, const Json& definitions, Json& used) {
  if (!schema.is_structured()) return;
  if (const Json& reference = member_or_null(schema, "$ref"); reference.is_string()) {
    const std::string path = reference.get<std::string>(), name = path.substr(path.rfind('/') + 1);
    if (used.contains(name) || !definitions.contains(name)) return;
    used[name] = definitions[name];
    return collect_definitions(definitions[name], definitions, used);
  }
  for (const Json& part : schema) collect_definitions(part, definitions, used);
}

// Arguments that stand one by one, each between tags or after its name. XGrammar has styles for the tags, but they
// allow spaces around a value, which would become part of a string.
class ArgumentList {
 public:
  ArgumentList(const ToolSyntax& syntax, const Json& definitions, SchemaAllowance& allowance)
      : syntax_(syntax), definitions_(definitions), allowance_(allowance) {}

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
    if (syntax_.value_open.empty()) {
      return tags::sequence({tags::text(syntax_.key_open), name, tags::text(">\n"),
                             raw_value(schema, fmt::format("\n{}", kParameterClose), syntax_.key_open),
                             tags::text("\n")});
    }
    const Json newline = tags::optional(tags::text("\n"));
    return tags::sequence({tags::text(syntax_.key_open), name, tags::text(kKeyClose), newline,
                           tags::text(syntax_.value_open), raw_value(schema, kValueClose, syntax_.value_open),
                           newline});
  }

  Json json_value(Json schema) const {
    Json used = Json::object();
    collect_definitions(schema, definitions_, used);
    // Each value is compiled by itself, with its own copy of what it refers to.
    allowance_.parts -= 4 + static_cast<int64_t>(dump_json(used).size()) / 30;
    if (allowance_.parts < 0)
      fail(ErrorKind::kInput, "the tools' schemas are too large; together they may have {} parts",
           SchemaAllowance::kParts);
    if (!used.empty()) schema["$defs"] = std::move(used);
    return tags::value(std::move(schema));
  }

  // With its closing tag. A string stands as it is, and anything else as JSON.
  Json raw_value(const Json& schema, std::string_view close, std::string_view open) const {
    const auto closed = [&](const Json& value) { return tags::sequence({value, tags::text(close)}); };
    std::vector<Json> options;
    for (const Json& option : member_or_null(schema, "anyOf")) options.push_back(raw_value(option, close, open));
    if (!options.empty()) return tags::one_of(std::move(options));
    for (const Json& listed : member_or_null(schema, "enum")) {
      options.push_back(tags::text(listed.is_string() ? listed.get<std::string>() : dump_json(listed)));
    }
    if (!options.empty()) return closed(tags::one_of(std::move(options)));
    if (!schema.empty() && member_or_null(schema, "type") != "string") return closed(json_value(schema));
    if (schema.contains("pattern")) return closed(tags::regex(schema["pattern"].get<std::string>()));
    const auto least = schema.value<int64_t>("minLength", 0);
    if (schema.contains("maxLength")) return tags::counted_text(least, schema["maxLength"].get<int64_t>(), close);
    const Json rest = tags::any_text({close.substr(close.find('<')), open, syntax_.close});
    return closed(least == 0 ? rest : tags::sequence({tags::regex(fmt::format(R"([^\n]{{{}}})", least)), rest}));
  }

  const ToolSyntax& syntax_;
  const Json& definitions_;
  SchemaAllowance& allowance_;
};

}  // namespace

Json arguments_tag(const Json& parameters, const ToolSyntax& syntax, SchemaOptions options,
                   SchemaAllowance& allowance) {
  options.raw_arguments = !syntax.key_open.empty();
  if (!syntax.quote.empty()) options.spelling = Spelling::kGemma;
  Json object =
      parameters.is_null() || parameters == Json::object() ? Json{{"properties", Json::object()}} : parameters;
  if (!object.is_object() || (object.contains("type") && object["type"] != "object" && options.exact)) {
    fail(ErrorKind::kInput, R"({} must be a schema of type "object")", options.name);
  }
  object["type"] = "object";
  const Json narrow = narrow_schema(object, options, allowance);
  if (!syntax.quote.empty()) return tags::value(narrow, "gemma");
  if (!options.raw_arguments && !syntax.keyword_arguments) return tags::value(narrow);

  const ArgumentList list(syntax, member_or_null(narrow, "$defs"), allowance);
  try {
    return list.of(narrow);
  } catch (const Unenforceable& reason) {
    if (options.exact) fail(ErrorKind::kInput, "{} cannot be enforced: {}", options.name, reason.what());
    return list.of(Json::object());
  }
}

}  // namespace bitsmith
