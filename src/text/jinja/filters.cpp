#include "text/jinja/filters.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "base/error.h"
#include "text/jinja/budget.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace bitsmith::jinja {

namespace {

Value spaces_or_text(const Value& width) {
  return width.is(Type::kString) ? width : apply_operator("*", Value::string(" "), width);
}

// With the arguments that transformers gives it, not Jinja's.
Value json_filter(const Value& value, const Arguments& arguments) {
  JsonStyle style = {.ascii_only = is_true(arguments.get(0, "ensure_ascii")),
                     .sort_keys = is_true(arguments.get(3, "sort_keys"))};
  if (const Value indent = arguments.get(1, "indent"); !indent.is_nothing()) {
    style.indent = spaces_or_text(indent).as_string();
    style.after_item = ",";
  }
  if (const Value separators = arguments.get(2, "separators"); !separators.is_nothing()) {
    style.after_item = get_item(separators, Value::integer(0)).as_string();
    style.after_key = get_item(separators, Value::integer(1)).as_string();
  }
  return Value::string(to_json_text(value, style));
}

Value indent_filter(const Value& text, const Arguments& arguments) {
  const Value margin = spaces_or_text(arguments.get(0, "width", Value::integer(4)));
  Items lines = call_method(text, "split", {{Value::string("\n")}}).as_items();
  for (size_t i = 0; i < lines.size(); ++i) {
    const bool wanted =
        i == 0 ? is_true(arguments.get(1, "first")) : is_true(lines[i]) || is_true(arguments.get(2, "blank"));
    if (wanted) lines[i] = apply_operator("+", margin, lines[i]);
  }
  return join_items(Value::list(std::move(lines)), "\n");
}

std::optional<double> number_in(const Value& value) {
  if (value.is_number() || value.is(Type::kUndefined)) return value.as_real();
  if (!value.is(Type::kString)) return std::nullopt;
  spend(value.as_string().size());
  const std::string text(strip(value.as_string(), Ends::kBoth));
  char* end = nullptr;
  const double number = std::strtod(text.c_str(), &end);
  return !text.empty() && end == text.c_str() + text.size() ? std::optional(number) : std::nullopt;
}

std::optional<Value> scalar_filter(std::string_view name, const Value& value, const Arguments& arguments) {
  if (name == "string" || name == "safe") return value.is(Type::kString) ? value : Value::string(to_text(value));
  if (name == "trim") return Value::string(strip(to_text(value), Ends::kBoth, arguments.get(0, "chars")));
  if (name == "tojson") return json_filter(value, arguments);
  if (name == "indent") return indent_filter(value, arguments);
  if (name == "upper" || name == "lower" || name == "capitalize" || name == "title" || name == "replace") {
    return call_method(Value::string(to_text(value)), name, arguments);
  }
  if (name == "default" || name == "d") {
    const bool absent = value.is(Type::kUndefined) || (is_true(arguments.get(1, "boolean")) && !is_true(value));
    return absent ? arguments.get(0, "default_value", Value::string("")) : value;
  }
  if (name == "format") {
    return apply_operator(
        "%", Value::string(to_text(value)),
        arguments.named.empty() ? Value::list(arguments.positional, Type::kTuple) : Value::dict(arguments.named));
  }
  if (name == "abs") return value.as_real() < 0 ? apply_operator("-", Value::integer(0), value) : value;
  if (name != "int" && name != "float") return std::nullopt;
  const std::optional<double> number = number_in(value);
  if (name == "float") return number ? Value::real(*number) : arguments.get(0, "default", Value::real(0));
  if (value.is_integer()) return Value::integer(value.as_integer());
  return number && std::abs(*number) < 0x1p63 ? Value::integer(static_cast<int64_t>(*number))
                                              : arguments.get(0, "default", Value::integer(0));
}

// `path` is a key, keys joined by dots, or nothing for the item itself.
Value attribute_of(Value item, const Value& path) {
  if (path.is_nothing()) return item;
  if (!path.is(Type::kString)) return get_item(item, path);
  const Value keys = call_method(path, "split", {{Value::string(".")}});
  for (const Value& key : keys.as_items()) {
    const bool is_index = key.as_string().find_first_not_of("0123456789") == std::string::npos;
    item = get_item(item, is_index ? apply_filter("int", key, {}) : key);
  }
  return item;
}

Value sort_key(const Value& item, const Value& path, const Value& case_sensitive) {
  const Value key = attribute_of(item, path);
  return key.is(Type::kString) && !is_true(case_sensitive) ? call_method(key, "lower", {}) : key;
}

Items sorted(const Items& items, const Value& path, const Value& case_sensitive, const Value& reverse) {
  Members keyed;
  for (const Value& item : items) keyed.emplace_back(sort_key(item, path, case_sensitive), item);
  const bool descending = is_true(reverse);
  std::stable_sort(keyed.begin(), keyed.end(), [&](const auto& a, const auto& b) {
    return descending ? is_less(b.first, a.first) : is_less(a.first, b.first);
  });
  Items result;
  for (const auto& pair : keyed) result.push_back(pair.second);
  return result;
}

Items unique_items(const Items& items, const Arguments& arguments) {
  Members seen;
  Items result;
  for (const Value& item : items) {
    set_member(seen, sort_key(item, arguments.get(1, "attribute"), arguments.get(0, "case_sensitive")), {});
    if (seen.size() > result.size()) result.push_back(item);
  }
  return result;
}

Arguments without_first(Arguments arguments) {
  if (!arguments.positional.empty()) arguments.positional.erase(arguments.positional.begin());
  return arguments;
}

// select, reject, selectattr and rejectattr.
Items selected(std::string_view name, const Items& items, const Arguments& arguments) {
  const bool by_attribute = name.ends_with("attr");
  const Arguments test = by_attribute ? without_first(arguments) : arguments, rest = without_first(test);
  Items result;
  for (const Value& item : items) {
    spend(kStepCost);
    const Value subject = by_attribute ? attribute_of(item, arguments.get(0, "")) : item;
    const bool passes =
        test.positional.empty() ? is_true(subject) : apply_test(test.positional[0].as_string(), subject, rest);
    if (passes == name.starts_with("select")) result.push_back(item);
  }
  return result;
}

Items mapped(const Items& items, const Arguments& arguments) {
  const Arguments rest = without_first(arguments);
  Items result;
  for (const Value& item : items) {
    if (arguments.positional.empty()) {
      const Value found = attribute_of(item, arguments.get(0, "attribute"));
      result.push_back(found.is(Type::kUndefined) ? arguments.get(0, "default", found) : found);
    } else {
      result.push_back(apply_filter(arguments.positional[0].as_string(), item, rest));
    }
  }
  return result;
}

std::optional<Value> list_filter(std::string_view name, const Value& value, const Arguments& arguments) {
  const auto items = [&] {
    spend(kStepCost * length_of(value));
    return Items(iterate(value).as_items());
  };
  if (name == "length" || name == "count") return Value::integer(length_of(value));
  if (name == "list") return Value::list(items());
  if (name == "items") return Value::list(value.is(Type::kUndefined) ? Items{} : pairs_of(value));
  if (name == "first" || name == "last") return get_item(iterate(value), Value::integer(name == "first" ? 0 : -1));
  if (name == "unique") return Value::list(unique_items(items(), arguments));
  if (name == "map") return Value::generated(is_true(value) ? mapped(items(), arguments) : Items{});
  if (name == "select" || name == "reject" || name == "selectattr" || name == "rejectattr") {
    return Value::generated(is_true(value) ? selected(name, items(), arguments) : Items{});
  }
  if (name == "reverse") {
    return get_slice(value.is(Type::kString) ? value : iterate(value), Value::none(), Value::none(),
                     Value::integer(-1));
  }
  if (name == "join") {
    const Arguments attribute = {.named = {{Value::string("attribute"), arguments.get(1, "attribute")}}};
    return join_items(Value::list(mapped(items(), attribute)), to_text(arguments.get(0, "d")));
  }
  if (name == "sum") {
    Value total = arguments.get(1, "start", Value::integer(0));
    for (const Value& item : items())
      total = apply_operator("+", total, attribute_of(item, arguments.get(0, "attribute")));
    return total;
  }
  if (name == "sort") {
    return Value::list(sorted(items(), arguments.get(2, "attribute"), arguments.get(1, "case_sensitive"),
                              arguments.get(0, "reverse")));
  }
  if (name == "dictsort") {
    const Value column = Value::integer(to_text(arguments.get(1, "by")) == "value" ? 1 : 0);
    return Value::list(
        sorted(pairs_of(value), column, arguments.get(0, "case_sensitive"), arguments.get(2, "reverse")));
  }
  if (name != "min" && name != "max") return std::nullopt;
  const Items ordered =
      sorted(items(), arguments.get(1, "attribute"), arguments.get(0, "case_sensitive"), Value::boolean(name == "max"));
  return ordered.empty() ? Value() : ordered[0];
}

}  // namespace

Value apply_filter(std::string_view name, const Value& value, const Arguments& arguments) {
  spend(kStepCost * (1 + arguments.positional.size() + arguments.named.size()));
  std::optional<Value> result = scalar_filter(name, value, arguments);
  if (!result) result = list_filter(name, value, arguments);
  if (!result) fail(ErrorKind::kInput, "the filter '{}' is not supported", name.substr(0, 80));
  return *result;
}

bool apply_test(std::string_view name, const Value& value, const Arguments& arguments) {
  constexpr std::pair<std::string_view, Type> kTypes[] = {{"undefined", Type::kUndefined}, {"none", Type::kNone},
                                                          {"boolean", Type::kBoolean},     {"integer", Type::kInteger},
                                                          {"float", Type::kFloat},         {"string", Type::kString},
                                                          {"mapping", Type::kDict}};
  constexpr std::pair<std::string_view, std::string_view> kComparisons[] = {
      {"equalto", "=="}, {"eq", "=="}, {"ne", "!="}, {"lt", "<"},  {"lessthan", "<"},
      {"le", "<="},      {"gt", ">"},  {"ge", ">="}, {"in", "in"}, {"greaterthan", ">"}};
  for (const auto& [test, type] : kTypes) {
    if (name == test) return value.is(type);
  }
  const Value other = arguments.get(0, "other");
  for (const auto& [test, symbol] : kComparisons) {
    if (name == test || name == symbol) return compare(symbol, value, other);
  }
  if (name == "defined") return !value.is(Type::kUndefined);
  if (name == "number") return value.is_number();
  if (name == "true" || name == "false") return value.is_same_object(Value::boolean(name == "true"));
  if (name == "sameas") return value.is_same_object(other);
  if (name == "callable") return value.is(Type::kMacro) || value.is(Type::kFunction);
  if (name == "iterable" || name == "sequence") {
    return value.is_list() || value.is(Type::kString) || value.is(Type::kDict) || value.is(Type::kUndefined);
  }
  if (name == "divisibleby") return !is_true(apply_operator("%", value, other));
  if (name == "odd" || name == "even") return is_true(apply_operator("%", value, Value::integer(2))) == (name == "odd");
  fail(ErrorKind::kInput, "the test '{}' is not supported", name.substr(0, 80));
}

}  // namespace bitsmith::jinja
