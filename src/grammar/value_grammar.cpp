#include "grammar/value_grammar.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>

#include "base/error.h"
#include "grammar/ebnf.h"

namespace bitsmith {

namespace {

// Room to indent. With no limit, a model that may not write what it wants can write spaces for ever.
constexpr std::string_view kJsonSpace = R"([ \n\r\t]{0,24})";
constexpr std::string_view kAnyInteger = R"("0" | "-"? [1-9] [0-9]*)";
// A call's arguments are parsed and written again, so these stay within 64 bits.
constexpr std::string_view kArgumentInteger = R"("0" | [1-9] [0-9]{0,18} | "-" [1-9] [0-9]{0,17})";
// The exponent stays within what a float holds.
constexpr std::string_view kAnyNumber =
    R"("-"? ("0" | [1-9] [0-9]*) ("." [0-9] [0-9]*)? ([eE] [+\-]? [0-2]? [0-9]? [0-9])?)";

struct Count {
  int64_t least = 0;
  std::optional<int64_t> most;

  Count(const Json& schema, const char* least_key, const char* most_key) : least(schema.value<int64_t>(least_key, 0)) {
    if (schema.contains(most_key)) most = schema[most_key].get<int64_t>();
  }
  // As EBNF writes it, with `done` taken off.
  std::string after(int64_t done) const {
    return fmt::format("{{{},{}}}", std::max<int64_t>(least - done, 0), most ? std::to_string(*most - done) : "");
  }
};

// Space follows each mark and value inside brackets, so that no two rules compete for it.
class ValueWriter {
 public:
  ValueWriter(const Json& definitions, const SchemaOptions& options, SchemaSet& set)
      : definitions_(definitions), options_(options), set_(set) {}

  std::string value(const Json& schema) {
    if (schema.empty()) return reference("any");
    if (schema.contains("$ref")) return reference(schema["$ref"].get<std::string>());
    std::vector<std::string> options;
    for (const Json& option : member_or_null(schema, "anyOf")) options.push_back(value(option));
    for (const Json& listed : member_or_null(schema, "enum")) options.push_back(constant(listed));
    if (!options.empty()) return rules_.choice(options);
    const Json& type = schema["type"];
    if (type == "object") return object(schema);
    if (type == "array") return array(schema);
    if (type == "string") return string(schema);
    if (schema.contains("automaton")) return automaton(schema, false);
    if (type == "integer") return rules_.rule(std::string(options_.of_arguments ? kArgumentInteger : kAnyInteger));
    if (type == "number") return rules_.rule(std::string(kAnyNumber));
    return type == "boolean" ? rules_.rule(R"("true" | "false")") : R"("null")";
  }

  std::string raw_string(const Json& schema) {
    const std::string text =
        schema.contains("automaton") ? automaton(schema, false) : rules_.any_text_without(options_.raw_ends);
    if (!schema.contains("maxLength")) return text;
    return schema["maxLength"] == 0
               ? R"("")"
               : rules_.rule(text, fmt::format("[max_chars={}]", schema["maxLength"].get<int64_t>()));
  }

  std::string finish(const std::string& root) {
    while (!undefined_.empty()) {
      const std::string name = std::move(undefined_.back());
      undefined_.pop_back();
      rules_.define(name, value(name == "any" ? any_value() : definitions_[name]));
    }
    std::string grammar = std::move(rules_).finish(root);
    set_.rule_bytes -= std::ssize(grammar);
    if (set_.rule_bytes < 0) {
      fail(ErrorKind::kInput, "{} is too large; the grammar of a request's schemas may have {} bytes", options_.name,
           SchemaSet::kRuleBytes);
    }
    return grammar;
  }

 private:
  static Json any_value() {
    return Json::parse(R"({"anyOf": [{"type": "object", "additionalProperties": {}}, {"type": "array", "items": {}},
        {"type": "string"}, {"type": "number"}, {"type": "boolean"}, {"type": "null"}]})");
  }

  std::string reference(std::string name) {
    if (referred_.insert(name).second) undefined_.push_back(name);
    return name;
  }

  std::string automaton(const Json& schema, bool as_json) {
    const auto number = schema["automaton"].get<size_t>();
    std::string& name = automata_[{number, as_json}];
    if (name.empty())
      name = as_json ? rules_.json_strings(set_.automata[number]) : rules_.plain_texts(set_.automata[number]);
    return name;
  }

  std::string string(const Json& schema) {
    if (!options_.quote.empty())
      return rules_.rule(fmt::format("{0} {1} {0}", Ebnf::literal(options_.quote), raw_string(schema)));
    if (schema.contains("automaton")) return automaton(schema, true);
    if (schema.size() > 1) return rules_.counted_json_strings(Count(schema, "minLength", "maxLength").after(0));
    if (any_string_.empty()) any_string_ = rules_.json_strings(texts_of_length(0, std::nullopt));
    return any_string_;
  }

  std::string constant(const Json& given) {
    if (given.is_string() && !options_.quote.empty())
      return Ebnf::literal(options_.quote + given.get<std::string>() + options_.quote);
    if (given.is_primitive()) {
      const std::string plain = dump_json(given), ascii = given.dump(-1, ' ', true, Json::error_handler_t::replace);
      return plain == ascii ? Ebnf::literal(plain) : rules_.choice({Ebnf::literal(plain), Ebnf::literal(ascii)});
    }
    std::string items;
    for (const auto& [name, item] : given.items()) {
      items += separator(items.empty() ? 0 : 1) +
               (given.is_object() ? member(key(name), constant(item)) : spaced(constant(item))) + " ";
    }
    return given.is_object() ? fmt::format(R"("{{" {} {}"}}")", space_, items)
                             : fmt::format(R"("[" {} {}"]")", space_, items);
  }

  std::string key(const std::string& name) { return options_.quote.empty() ? constant(name) : Ebnf::literal(name); }
  std::string spaced(const std::string& part) const { return part + " " + space_; }
  std::string member(const std::string& name, const std::string& part) const {
    return spaced(spaced(spaced(name) + R"( ":")") + " " + part);
  }
  std::string separator(int64_t written) const { return written == 0 ? "" : spaced(R"(",")") + " "; }

  // The ways on from a place between brackets.
  struct Rest {
    bool may_close = false;
    std::string items;  // one more at least, through the closing bracket; empty if none can come
  };

  // Empty if there is no way on.
  std::string spell(const Rest& rest, int64_t written, const std::string& close) {
    std::vector<std::string> options;
    if (rest.may_close) options.push_back(close);
    if (!rest.items.empty()) options.push_back(separator(written) + rest.items);
    return options.empty() ? "" : rules_.choice(options);
  }

  // As many more of `item` as the count asks for. With no item there are no more.
  Rest repeats(int64_t written, const Count& count, const std::string& item, const std::string& close) {
    if (item.empty() || written == count.most) return {written >= count.least};
    const std::string more =
        written + 1 == count.most ? "" : rules_.rule(separator(1) + item) + count.after(written + 1);
    return {written >= count.least, fmt::format("{} {} {}", item, more, close)};
  }

  std::string array(const Json& schema) {
    const Count count(schema, "minItems", "maxItems");
    const Json& tuple = member_or_null(schema, "prefixItems");
    const std::string close = R"("]")";
    Rest rest =
        repeats(std::ssize(tuple), count, schema["items"] == false ? "" : spaced(value(schema["items"])), close);
    for (int64_t place = std::ssize(tuple); place-- > 0;) {
      rest = {place >= count.least, spaced(value(tuple[place])) + " " + spell(rest, place + 1, close)};
    }
    return rules_.rule(fmt::format(R"("[" {} {})", space_, spell(rest, 0, close)));
  }

  std::string unlisted_member(const Json& schema) {
    if (schema["additionalProperties"] == false) return "";
    const bool quoted = options_.quote.empty();
    const std::string name = schema.contains("automaton")       ? automaton(schema, quoted)
                             : schema.contains("propertyNames") ? value(schema["propertyNames"])
                             : quoted                           ? string({{"type", "string"}})
                                                                : "[a-zA-Z_] [a-zA-Z0-9_]*";
    return member(name, value(schema["additionalProperties"]));
  }

  // From the last property to the first. `rests[n]` is what follows once n have been written, where the
  // last n stands for all counts that lead to the same.
  std::string object(const Json& schema) {
    const Count count(schema, "minProperties", "maxProperties");
    const Json& properties = member_or_null(schema, "properties");
    const int64_t top =
        std::min<int64_t>(count.most.value_or(std::max<int64_t>(count.least, 1)), std::ssize(properties));
    const std::string unlisted = unlisted_member(schema), close = R"("}")";
    std::vector<Rest> rests;
    for (int64_t written = 0; written <= top; ++written) rests.push_back(repeats(written, count, unlisted, close));
    for (auto property = properties.end(); property != properties.begin();) {
      --property;
      const std::string one = member(key(property.key()), value(*property));
      const bool required = std::ranges::count(member_or_null(schema, "required"), Json(property.key())) > 0;
      for (int64_t written = 0; written <= top; ++written) {
        const std::string next = written == count.most ? "" : spell(rests[std::min(written + 1, top)], 1, close);
        Rest& rest = rests[written];
        if (required) rest = {};
        if (!next.empty()) rest.items = rules_.rule(one + " " + next + (rest.items.empty() ? "" : " | " + rest.items));
      }
    }
    return rules_.rule(fmt::format(R"("{{" {} {})", space_, spell(rests[0], 0, close)));
  }

  const Json& definitions_;
  const SchemaOptions& options_;
  SchemaSet& set_;
  Ebnf rules_;
  const std::string space_ = rules_.rule(std::string(kJsonSpace));
  std::string any_string_;
  std::map<std::pair<size_t, bool>, std::string> automata_;
  std::set<std::string> referred_;
  std::vector<std::string> undefined_;
};

}  // namespace

std::string value_grammar(const Json& schema, const Json& definitions, const SchemaOptions& options, SchemaSet& set) {
  ValueWriter writer(definitions, options, set);
  return writer.finish(writer.value(schema));
}

std::string raw_string_grammar(const Json& schema, const SchemaOptions& options, SchemaSet& set) {
  ValueWriter writer(schema, options, set);
  return writer.finish(writer.raw_string(schema));
}

}  // namespace bitsmith
