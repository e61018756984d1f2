#include "grammar/schema.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/function_ref.h"
#include "base/strings.h"
#include "grammar/pattern.h"
#include "grammar/schema_merge.h"
#include "grammar/schema_numbers.h"
#include "grammar/schema_strings.h"

namespace bitsmith {

namespace {

// The keywords that say something of each type.
const std::vector<std::pair<std::string, std::vector<std::string>>>& keywords_by_type() {
  static const std::vector<std::string> numeric = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum",
                                                   "multipleOf"};
  static const std::vector<std::pair<std::string, std::vector<std::string>>> table = {
      {"object",
       {"properties", "required", "additionalProperties", "unevaluatedProperties", "patternProperties", "propertyNames",
        "minProperties", "maxProperties"}},
      {"array", {"items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"}},
      {"string", {"pattern", "format", "minLength", "maxLength"}},
      {"number", numeric}};
  return table;
}

// The first of the keywords that is there.
const Json& first_keyword(const Json& schema, std::initializer_list<const char*> keys) {
  const auto* found = std::ranges::find_if(keys, [&](const char* key) { return schema.contains(key); });
  return member_or_null(schema, found == keys.end() ? *keys.begin() : *found);
}

// A keyword such as minItems, if it is there.
std::optional<int64_t> count_keyword(const Json& schema, const std::string& key) {
  const Json& value = member_or_null(schema, key);
  if (value.is_null()) return std::nullopt;
  const double count = value.is_number() ? value.get<double>() : -1;
  if (count < 0 || count != std::floor(count)) throw Unenforceable(fmt::format("{} is not a count", key));
  if (count > kMaxSchemaCount && key.starts_with("min"))
    throw Unenforceable(fmt::format("{} is over {}", key, kMaxSchemaCount));
  return static_cast<int64_t>(std::min<double>(count, kMaxSchemaCount));
}

// Long strings count as several.
int64_t count_values(const Json& value) {
  if (value.is_string()) return 1 + std::ssize(value.get_ref<const std::string&>()) / 256;
  int64_t count = 1;
  if (value.is_structured()) {
    for (const Json& item : value) count += count_values(item);
  }
  return count;
}

bool is_bare_reference(const Json& schema) {
  if (!schema.contains("$ref")) return false;
  for (const auto& [key, value] : schema.items()) {
    if (key != "$ref" && is_assertion(key)) return false;
  }
  return true;
}

// Whether no value is valid for both, as their types or their listed values show.
bool differ_plainly(const Json& a, const Json& b) {
  const Json first = listed_values(a), second = listed_values(b);
  if (!first.is_null() && !second.is_null()) {
    std::set<SortedJson> seen;  // in which the order of keys does not count
    for (const Json& value : first) seen.insert(SortedJson(value));
    return std::ranges::none_of(second, [&](const Json& value) { return seen.contains(SortedJson(value)); });
  }
  const std::set<std::string> types = allowed_types(a);
  return std::ranges::none_of(allowed_types(b), [&](const std::string& type) { return types.contains(type); });
}

class SchemaNarrower {
 public:
  SchemaNarrower(const Json& root, const SchemaOptions& options, SchemaSet& set)
      : root_(root), options_(options), set_(set) {}

  NarrowSchema run() {
    Json narrow = this->narrow(root_, {"#", 0, Level::kTop});
    return {std::move(narrow), std::move(definitions_)};
  }

 private:
  enum class Level { kTop, kArgument, kInner };
  struct Place {
    std::string path;
    int depth;
    Level level;
    int64_t options = 1;  // of the choices that this one stands directly in

    Place beside(const std::string& step, int64_t count) const {
      return {path + "/" + step, depth + 1, level, options * count};
    }
    Place inside(const std::string& step) const { return {path + "/" + step, depth + 1, Level::kInner}; }
  };

  void spend(int64_t parts, size_t bytes = 0) {
    set_.parts -= parts;
    set_.bytes -= static_cast<int64_t>(bytes);
    if (set_.parts < 0 || set_.bytes < 0 || set_.copies < 0) {
      fail(ErrorKind::kInput, "{} is too large; a request's schemas may have {} parts and {} bytes of names and values",
           options_.name, SchemaSet::kParts, SchemaSet::kBytes);
    }
  }

  void spend_text(const std::string& text, std::string_view what) {
    if (std::ssize(text) > kMaxSchemaTextBytes)
      throw Unenforceable(fmt::format("{} is over {} bytes", what, kMaxSchemaTextBytes));
    spend(0, text.size());
  }

  void check_depth(int depth) const {
    if (depth > kMaxSchemaDepth) {
      fail(ErrorKind::kInput, "{} is nested over {} deep, or has a $ref that leads only to itself", options_.name,
           kMaxSchemaDepth);
    }
  }

  Json narrow(const Json& schema, const Place& place) {
    check_depth(place.depth);
    spend(1);
    try {
      if (place.level == Level::kInner && is_bare_reference(schema)) return narrow_reference(schema["$ref"], place);
      return narrow_flat(flatten(schema, place.depth), place);
    } catch (const Unenforceable& reason) {
      if (options_.exact) {
        fail(ErrorKind::kInput, "{} cannot be enforced at {:.200}: {}", options_.name, place.path, reason.what());
      }
      const Json& type = member_or_null(schema, "type");
      if (type == "object") return {{"type", type}, {"additionalProperties", Json::object()}};
      if (type == "array")
        return narrow_array({{"items", member_or_null(schema, "items").is_object() ? schema["items"] : Json(true)}},
                            place);
      const bool scalar = type == "string" || type == "integer" || type == "number" || type == "boolean";
      return scalar ? Json{{"type", type}} : Json::object();
    }
  }

  const Json& resolve(const Json& reference) const {
    const std::string text = reference.is_string() ? reference.get<std::string>() : "";
    try {
      if (text.starts_with('#')) return root_.at(Json::json_pointer(text.substr(1)));
    } catch (const Json::exception&) {  // NOLINT(bugprone-empty-catch): the error is the same
    }
    throw Unenforceable(fmt::format("$ref {:.100} names no part of this schema", dump_json(reference)));
  }

  Json narrow_reference(const Json& reference, const Place& place) {
    const Json& target = resolve(reference);
    const auto [entry, is_new] = definition_names_.emplace(&target, fmt::format("d{}", definition_names_.size()));
    const std::string name = entry->second;
    if (is_new) {
      // Flat, so that a cycle of references ends at the depth limit.
      Json definition = narrow(is_bare_reference(target) ? flatten(target, place.depth) : target,
                               {reference.get<std::string>(), place.depth + 1, Level::kInner, place.options});
      definitions_[name] = std::move(definition);
    }
    return {{"$ref", name}};
  }

  // A part's unevaluatedItems and unevaluatedProperties do not see the schema that it joins.
  static Json as_part(Json flat) {
    const char* rest_of_items = member_or_null(flat, "items").is_array() ? "additionalItems" : "items";
    for (const auto& [key, rest] :
         {std::pair("unevaluatedItems", rest_of_items), {"unevaluatedProperties", "additionalProperties"}}) {
      if (!flat.contains(key)) continue;
      if (flat.contains("anyOf") || flat.contains("oneOf"))
        throw Unenforceable(fmt::format("{} in a part cannot go with a choice", key));
      flat.emplace(rest, Json(flat[key]));
      flat.erase(key);
    }
    return flat;
  }

  // The same schema as one object, without annotations, $ref or allOf.
  Json flatten(const Json& schema, int depth) {
    check_depth(depth);
    if (schema == true) return Json::object();
    if (!schema.is_object())
      throw Unenforceable(schema == false ? "false allows no value" : "a schema must be an object");
    if (&schema != &root_ && schema.contains("$id") && (schema.contains("$defs") || schema.contains("definitions"))) {
      throw Unenforceable("$id below the top changes what $ref means");
    }
    Json flat = Json::object();
    for (const auto& [key, value] : schema.items()) {
      if (is_assertion(key) && key != "$ref" && key != "allOf") flat[key] = value;
    }
    set_.copies -= count_values(flat);
    spend(0);
    const auto merge = [&](const Json& part) {
      spend(1);
      merge_schema(flat, as_part(flatten(part, depth + 1)));
    };
    if (schema.contains("$ref")) merge(resolve(schema["$ref"]));
    if (schema.contains("allOf") && !schema["allOf"].is_array()) throw Unenforceable("allOf is not a list");
    for (const Json& part : member_or_null(schema, "allOf")) merge(part);
    return flat;
  }

  Json narrow_flat(const Json& schema, const Place& place) {
    for (const char* key : {"not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas",
                            "$dynamicRef", "$recursiveRef"}) {
      if (schema.contains(key)) throw Unenforceable(fmt::format("a grammar cannot express {}", key));
    }
    if (schema.contains("anyOf")) return narrow_choice(schema, "anyOf", place);
    if (schema.contains("oneOf")) return narrow_choice(schema, "oneOf", place);
    if (Json values = listed_values(schema); !values.is_null()) return narrow_values(schema, std::move(values));

    std::set<std::string> types = schema.contains("type") ? allowed_types(schema) : implied_types(schema);
    if (types.empty() && !schema.contains("type")) return Json::object();
    if (types.empty()) throw Unenforceable("no type is allowed");
    if (is_untyped(schema)) {
      // Alone, a format is only an annotation, unless a meta-schema of the writer's own says otherwise.
      const Json& dialect = member_or_null(root_, "$schema");
      const bool is_standard = !dialect.is_string() || contains(dialect.get<std::string>(), "//json-schema.org/");
      if (schema.size() == 1 && schema.contains("format") && is_standard) return Json::object();
      types = allowed_types(schema);
    }
    if (types.contains("number")) types.erase("integer");
    Json options = Json::array();
    for (const std::string& type : types) options.push_back(narrow_type(schema, type, place));
    return options.size() == 1 ? options[0] : Json{{"anyOf", options}};
  }

  bool allows_unmeant() {
    // An argument that stands without quotes could not be read back by its type.
    if (options_.of_arguments) return false;
    set_.has_unmeant_values = true;
    return !set_.only_meant_values;
  }

  bool is_untyped(const Json& schema) { return !schema.contains("type") && allows_unmeant(); }

  static std::set<std::string> implied_types(const Json& schema) {
    std::set<std::string> types;
    for (const auto& [type, keys] : keywords_by_type()) {
      if (std::ranges::any_of(keys, [&](const std::string& key) { return schema.contains(key); })) types.insert(type);
    }
    return types;
  }

  Json narrow_values(const Json& schema, Json values) {
    if (values.empty()) throw Unenforceable("enum or const has no value of an allowed type");
    spend(std::ssize(values) / 2);
    for (const Json& value : values) {
      const std::string text = dump_json(value);
      spend_text(text, "a value of enum or const");
      if (may_have_lost_digits(value)) throw Unenforceable("enum or const has a whole number of over 64 bits");
      if (!options_.quote.empty() && contains(text, replaced(options_.quote, "\"", "\\\""))) {
        throw Unenforceable("enum or const has the model's own mark for a quote");
      }
    }
    for (const auto& [type, keys] : keywords_by_type()) {
      if (std::ranges::none_of(values, [&](const Json& value) { return value.type_name() == type; })) continue;
      for (const std::string& key : keys) {
        if (schema.contains(key) && key != "format")
          throw Unenforceable(fmt::format("{} cannot go with enum or const", key));
      }
    }
    return {{"enum", std::move(values)}};
  }

  Json narrow_choice(const Json& schema, const std::string& keyword, const Place& place) {
    if (!schema[keyword].is_array() || schema[keyword].empty())
      throw Unenforceable(keyword + " is not a list of schemas");
    if (place.options * std::ssize(schema[keyword]) > kMaxSchemaOptions) {
      throw Unenforceable(
          fmt::format("{} may have {} options, with those of choices around it", keyword, kMaxSchemaOptions));
    }
    Json siblings = schema, options = Json::array(), narrowed = Json::array();
    siblings.erase(keyword);
    for (const Json& option : schema[keyword]) {
      set_.copies -= count_values(siblings);
      spend(1);
      Json joined = siblings;
      joined["allOf"] = Json::array({option});
      options.push_back(siblings.empty() ? option : joined);
    }
    if (keyword == "oneOf") make_exclusive(options, place.depth);
    for (const Json& option : options) {
      narrowed.push_back(
          narrow(option, place.beside(fmt::format("{}/{}", keyword, narrowed.size()), std::ssize(options))));
    }
    return {{"anyOf", std::move(narrowed)}};
  }

  // A grammar can only offer a choice, so what is written for one option must be invalid for each other.
  void make_exclusive(Json& options, int depth) {
    std::vector<Json> flat;
    for (const Json& option : options) flat.push_back(flatten(option, depth));
    spend(std::ssize(flat) * std::ssize(flat) / 8);
    for (size_t i = 0; i < flat.size(); ++i) {
      std::set<std::string> tags;
      bool must_be_object = false;
      for (size_t other = 0; other < flat.size(); ++other) {
        if (other == i || differ_plainly(flat[i], flat[other])) continue;
        must_be_object = true;
        if (objects_differ(flat[i], flat[other], depth, tags) || !options_.exact) continue;
        throw Unenforceable(
            fmt::format("options {} and {} of oneOf may overlap; use anyOf, or tell them apart by a const", i, other));
      }
      for (const Json& name : member_or_null(flat[i], "required")) {
        if (name.is_string()) tags.erase(name.get<std::string>());
      }
      Json more = Json::object();
      if (!tags.empty()) more["required"] = tags;
      if (must_be_object && options_.exact) more["type"] = "object";
      if (!more.empty()) options[i] = {{"allOf", Json::array({options[i], more})}};
    }
  }

  // Whether no object that is written for one schema is valid for the other. Adds to `tags` any property that must be
  // written for this to hold.
  bool objects_differ(const Json& written, const Json& other, int depth, std::set<std::string>& tags) {
    const Json& properties = member_or_null(written, "properties");
    const std::set<std::string> types = written.contains("type") ? allowed_types(written) : implied_types(written);
    if (types != std::set<std::string>{"object"} || !properties.is_object()) return false;
    for (const auto& [name, property] : properties.items()) {
      const Json& theirs = member_or_null(member_or_null(other, "properties"), name);
      if (theirs.is_object() && property.is_object() &&
          differ_plainly(flatten(property, depth), flatten(theirs, depth))) {
        tags.insert(name);
        return true;
      }
    }
    const Json& rest = first_keyword(written, {"additionalProperties", "unevaluatedProperties"});
    if ((!rest.is_null() && rest != false) || written.contains("anyOf") || written.contains("oneOf") ||
        written.contains("patternProperties")) {
      return false;
    }
    const Json& required = member_or_null(written, "required");
    return std::ranges::any_of(member_or_null(other, "required"), [&](const Json& name) {
      return name.is_string() && !properties.contains(name.get<std::string>()) &&
             std::ranges::count(required, name) == 0;
    });
  }

  Json narrow_type(const Json& schema, const std::string& type, const Place& place) {
    if (type == "object") return narrow_object(schema, place);
    if (type == "array") return narrow_array(schema, place);
    if (type == "string") return narrow_string(schema, place.level == Level::kArgument || !options_.quote.empty());
    Json narrow = {{"type", type}};
    if ((type == "integer" || type == "number") && implied_types(schema).contains("number")) {
      narrow["automaton"] =
          keep_automaton({type, schema, options_.of_arguments}, [&] { return numbers_of(schema, type); });
    }
    return narrow;
  }

  // A call's arguments are parsed and written again, which keeps whole numbers of 64 bits.
  Automaton numbers_of(const Json& schema, const std::string& type) const {
    const bool whole = type == "integer" || schema.contains("multipleOf");
    Automaton numbers = number_automaton(schema, whole);
    if (!whole || !options_.of_arguments) return numbers;
    try {
      numbers = intersection(numbers, number_automaton({{"minimum", INT64_MIN}, {"maximum", UINT64_MAX}}, true));
    } catch (const TooManyStates&) {
      // A large divisor leaves room only to count the digits.
      numbers = intersection(numbers, texts_of_length(1, kMaxStates / std::ssize(numbers.states)));
    }
    if (numbers.states.empty()) throw Unenforceable("minimum and maximum leave no whole number of 64 bits");
    return numbers;
  }

  // Many properties have the same bounds or format.
  size_t keep_automaton(const Json& source, FunctionRef<Automaton()> make) {
    spend(10);
    const std::string key = dump_json(source);
    if (const auto known = set_.automaton_numbers.find(key); known != set_.automaton_numbers.end())
      return known->second;
    set_.automata.push_back(make());
    return set_.automaton_numbers[key] = set_.automata.size() - 1;
  }

  // A length alone is counted as the string is written, with no state for each place.
  Json narrow_string(const Json& schema, bool raw) {
    const int64_t least = count_keyword(schema, "minLength").value_or(0);
    const std::optional<int64_t> most = count_keyword(schema, "maxLength");
    if (most && *most < least) throw Unenforceable("minLength is more than maxLength");
    Json narrow = {{"type", "string"}};
    const bool has_form = has_pattern_or_format(schema);
    if (has_form || (raw && (least > 0 || most))) {
      narrow["automaton"] = keep_automaton({"string", has_form ? schema : Json(least), raw}, [&] {
        Automaton strings = string_automaton(schema, least, has_form ? most : std::nullopt);
        return raw ? without_raw_ends(strings) : strings;
      });
    } else if (least > 0) {
      narrow["minLength"] = least;
    }
    if (most && !has_form) narrow["maxLength"] = *most;
    if (most || least > 0) spend(4);
    return narrow;
  }

  Automaton without_raw_ends(const Automaton& strings) const {
    Automaton writable;
    try {
      writable = intersection(strings, texts_without(options_.raw_ends));
    } catch (const TooManyStates&) {
      // Each of the ends has this in it.
      writable = intersection(strings, texts_without({"<"}));
    }
    if (writable.states.empty()) throw Unenforceable("pattern asks for a tag that would end the string");
    return writable;
  }

  Json narrow_array(const Json& schema, const Place& place) {
    const int64_t least = count_keyword(schema, "minItems").value_or(0);
    const std::optional<int64_t> most = count_keyword(schema, "maxItems");
    if (member_or_null(schema, "uniqueItems") == true && most.value_or(2) > 1)
      throw Unenforceable("a grammar cannot express uniqueItems");
    if (most && *most < least) throw Unenforceable("minItems is more than maxItems");
    const bool draft_tuple = member_or_null(schema, "items").is_array();
    const std::string tuple_key = draft_tuple ? "items" : "prefixItems";
    const Json& rest = first_keyword(schema, {draft_tuple ? "additionalItems" : "items", "unevaluatedItems"});

    Json narrow = {{"type", "array"}}, tuple = Json::array();
    for (const Json& item : member_or_null(schema, tuple_key)) {
      if (std::ssize(tuple) == most) break;
      tuple.push_back(this->narrow(item, place.inside(fmt::format("{}/{}", tuple_key, tuple.size()))));
    }
    const bool may_end = rest.is_null() && !tuple.empty() && least <= std::ssize(tuple) && std::ssize(tuple) != most;
    if (rest == false || (may_end && !allows_unmeant())) {
      if (least > std::ssize(tuple)) throw Unenforceable("minItems is more than the items allowed");
      narrow["items"] = false;
    } else {
      narrow["items"] = rest.is_null() ? Json::object() : this->narrow(rest, place.inside("items"));
    }
    if (!tuple.empty()) narrow["prefixItems"] = std::move(tuple);
    if (least > 0) narrow["minItems"] = least;
    if (most) narrow["maxItems"] = *most;
    if (least > 1 || most) spend(10);
    return narrow;
  }

  Json narrow_object(const Json& schema, const Place& place) {
    const Json& rest = first_keyword(schema, {"additionalProperties", "unevaluatedProperties"});
    const auto member = [&](const std::string& step) {
      Place inner = place.inside(step);
      if (place.level == Level::kTop && options_.raw_arguments) inner.level = Level::kArgument;
      return inner;
    };
    Json listed = schema.contains("properties") ? schema["properties"] : Json::object();
    if (!listed.is_object()) throw Unenforceable("properties is not an object");
    std::set<std::string> required;
    for (const Json& name : member_or_null(schema, "required")) {
      if (!name.is_string() || !schema["required"].is_array()) throw Unenforceable("required is not a list of names");
      required.insert(name.get<std::string>());
    }
    if (std::ssize(required) > kMaxSchemaProperties || std::ssize(listed) > kMaxSchemaProperties) {
      throw Unenforceable(fmt::format("an object may have {} properties", kMaxSchemaProperties));
    }
    for (const Json& name : member_or_null(schema, "required")) {
      listed.emplace(name.get<std::string>(), rest.is_null() ? Json(true) : Json(rest));
    }

    Json narrow = {{"type", "object"}}, properties = Json::object();
    for (const auto& [name, property] : listed.items()) {
      if (property == false && !required.contains(name)) continue;
      spend_text(name, "a property's name");
      properties[name] = this->narrow(property, member("properties/" + name));
    }
    // Unless the schema invites more, a model writes only the properties that it lists. An option without a type is
    // rather a condition, which the properties of the others do not break.
    const bool is_condition =
        place.options > 1 && !schema.contains("patternProperties") && !schema.contains("propertyNames");
    const bool open = rest.is_null()
                          ? (!schema.contains("properties") && required.empty()) || (is_condition && is_untyped(schema))
                          : rest != false;
    narrow["additionalProperties"] =
        !open ? Json(false) : this->narrow(rest.is_null() ? Json(true) : rest, member("additionalProperties"));
    narrow_keys(schema, !listed.empty(), place, narrow);
    try {
      if (open && !listed.empty()) narrow["automaton"] = unlisted_keys(listed);
    } catch (const TooManyStates&) {
      narrow["additionalProperties"] = false;  // no key could be told from so many names
    }
    narrow_property_count(schema, std::ssize(required), std::ssize(properties), narrow);
    if (!properties.empty()) narrow["properties"] = std::move(properties);
    if (!required.empty()) narrow["required"] = required;
    return narrow;
  }

  size_t unlisted_keys(const Json& listed) {
    std::vector<std::string> names;
    for (const auto& [name, property] : listed.items()) names.push_back(name);
    return keep_automaton({"keys", names}, [&] {
      const Automaton others = texts_other_than(names);
      return options_.quote.empty() ? others : intersection(others, pattern_automaton(R"(^[A-Za-z_]\w*$)"));
    });
  }

  void narrow_keys(const Json& schema, bool lists_properties, const Place& place, Json& narrow) {
    const Json& patterns = member_or_null(schema, "patternProperties");
    Json names = schema.contains("propertyNames") ? flatten(schema["propertyNames"], place.depth) : Json::object();
    if (member_or_null(names, "type") == "string") names.erase("type");
    if (patterns.empty() && names.empty()) return;
    const bool bare_keys = !options_.quote.empty() || (place.level == Level::kTop && options_.raw_arguments);
    if (lists_properties || bare_keys ||
        (!patterns.empty() && (!patterns.is_object() || patterns.size() > 1 || !names.empty()))) {
      throw Unenforceable(
          "propertyNames, or one pattern in patternProperties, must be the only rule for the keys of a JSON object");
    }
    if (!patterns.empty()) {
      names["pattern"] = patterns.begin().key();
      narrow["additionalProperties"] = this->narrow(patterns.front(), place.inside("patternProperties"));
    }
    if (narrow["additionalProperties"] == false) return;
    names["type"] = "string";
    narrow["propertyNames"] = this->narrow(names, place.inside("propertyNames"));
  }

  void narrow_property_count(const Json& schema, int64_t required, int64_t listed, Json& narrow) {
    const int64_t least = count_keyword(schema, "minProperties").value_or(0);
    const std::optional<int64_t> most = count_keyword(schema, "maxProperties");
    const bool open = narrow["additionalProperties"] != false;
    if (most && *most < std::max(least, required))
      throw Unenforceable("maxProperties is less than the properties needed");
    if (least > required && !(open && least == 1)) {
      // A key that is written twice counts once.
      if (least > listed) throw Unenforceable("minProperties is more than the listed properties");
      narrow["additionalProperties"] = false;
    }
    if (least > required) narrow["minProperties"] = least;
    if (most && (open || *most < listed)) narrow["maxProperties"] = *most;
    // XGrammar has a rule for each property at each count.
    if (narrow.contains("minProperties") || narrow.contains("maxProperties")) spend(listed * listed);
  }

  const Json& root_;
  const SchemaOptions& options_;
  SchemaSet& set_;
  std::map<const Json*, std::string> definition_names_;
  Json definitions_ = Json::object();
};

}  // namespace

NarrowSchema narrow_schema(const Json& schema, const SchemaOptions& options, SchemaSet& set) {
  return SchemaNarrower(schema, options, set).run();
}

}  // namespace bitsmith
