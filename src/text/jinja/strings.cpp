#include "text/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "text/jinja/budget.h"
#include "text/jinja/printing.h"
#include "text/utf8.h"

namespace bitsmith::jinja {

namespace {

bool is_python_space(char32_t character) {
  return is_unicode_space(character) || (character >= 0x1C && character <= 0x1F);
}

Value change_case(std::string_view text, std::string_view method) {
  std::string changed;
  bool after_letter = false;
  for (size_t offset = 0; offset < text.size();) {
    const bool upper =
        method == "upper" || (method == "capitalize" && offset == 0) || (method == "title" && !after_letter);
    const auto character = static_cast<utf8proc_int32_t>(next_character(text, offset));
    append_utf8(changed, upper ? utf8proc_toupper(character) : utf8proc_tolower(character));
    after_letter = utf8proc_toupper(character) != utf8proc_tolower(character);
  }
  return Value::string(changed);
}

Items split_at_spaces(std::string_view text, int64_t cuts) {
  Items parts;
  for (text = strip(text, Ends::kLeft); !text.empty(); text = strip(text, Ends::kLeft)) {
    size_t end = std::ssize(parts) == cuts ? text.size() : 0;
    for (size_t after = end; end < text.size() && !is_python_space(next_character(text, after));) end = after;
    parts.push_back(Value::string(text.substr(0, end)));
    text.remove_prefix(end);
  }
  return parts;
}

// A negative number of cuts means all.
Items split_text(std::string_view text, const Value& separator, int64_t cuts) {
  if (separator.is_nothing()) return split_at_spaces(text, cuts);
  const std::string& mark = separator.as_string();
  if (mark.empty()) fail(ErrorKind::kInput, "an empty string was used as a separator");
  Items parts;
  for (size_t found = 0; std::ssize(parts) != cuts && (found = find_text(text, mark)) != std::string_view::npos;) {
    parts.push_back(Value::string(text.substr(0, found)));
    text.remove_prefix(found + mark.size());
  }
  parts.push_back(Value::string(text));
  return parts;
}

bool has_affix(std::string_view text, const Value& affixes, bool at_start) {
  const Items all = affixes.is(Type::kTuple) ? affixes.as_items() : Items{affixes};
  spend(kStepCost * all.size());
  return std::any_of(all.begin(), all.end(), [&](const Value& affix) {
    spend(affix.as_string().size());
    return at_start ? text.starts_with(affix.as_string()) : text.ends_with(affix.as_string());
  });
}

std::optional<Value> call_string_method(std::string_view text, std::string_view name, const Arguments& arguments) {
  const Value first = arguments.get(0, "sep"), all = Value::integer(-1);
  if (name == "strip") return Value::string(strip(text, Ends::kBoth, first));
  if (name == "lstrip") return Value::string(strip(text, Ends::kLeft, first));
  if (name == "rstrip") return Value::string(strip(text, Ends::kRight, first));
  if (name == "upper" || name == "lower" || name == "capitalize" || name == "title") return change_case(text, name);
  if (name == "split") return Value::list(split_text(text, first, arguments.get(1, "maxsplit", all).as_integer()));
  if (name == "join") return join_items(first, text);
  if (name == "replace") {
    const int64_t count = arguments.get(2, "count", all).as_integer();
    return join_items(Value::list(split_text(text, Value::string(first.as_string()), count)),
                      arguments.get(1, "new").as_string());
  }
  if (arguments.positional.size() != 1) return std::nullopt;
  if (name == "startswith" || name == "endswith") return Value::boolean(has_affix(text, first, name == "startswith"));
  if (name == "count") return Value::integer(std::ssize(split_text(text, first, -1)) - 1);
  if (name != "find") return std::nullopt;
  const size_t found = find_text(text, first.as_string());
  return found == std::string_view::npos
             ? all
             : Value::integer(static_cast<int64_t>(count_characters(text.substr(0, found))));
}

std::optional<Value> call_dict_method(const Value& dict, std::string_view name, const Arguments& arguments) {
  if (name == "items") return Value::list(pairs_of(dict));
  if (name == "keys") return iterate(dict);
  if (name == "get") {
    const Value* found = find_member(dict.as_members(), arguments.get(0, "key"));
    return found != nullptr ? *found : arguments.get(1, "default", Value::none());
  }
  if (name != "values") return std::nullopt;
  Items values;
  for (const auto& member : dict.as_members()) values.push_back(member.second);
  return Value::list(std::move(values));
}

}  // namespace

std::string_view strip(std::string_view text, Ends ends, const Value& characters) {
  const auto is_stripped = [&](size_t start, size_t end) {
    spend(1);
    if (characters.is_nothing()) return is_python_space(next_character(text, start));
    return find_text(characters.as_string(), text.substr(start, end - start)) != std::string_view::npos;
  };
  while (ends != Ends::kRight && !text.empty()) {
    size_t end = 0;
    next_character(text, end);
    if (!is_stripped(0, end)) break;
    text.remove_prefix(end);
  }
  while (ends != Ends::kLeft && !text.empty()) {
    size_t start = text.size();
    previous_character(text, start);
    if (!is_stripped(start, text.size())) break;
    text = text.substr(0, start);
  }
  return text;
}

size_t find_text(std::string_view text, std::string_view wanted) {
  if (wanted.empty()) return 0;
  const auto* found = static_cast<const char*>(memmem(text.data(), text.size(), wanted.data(), wanted.size()));
  spend(found != nullptr ? found - text.data() + wanted.size() : text.size());
  return found != nullptr ? static_cast<size_t>(found - text.data()) : std::string_view::npos;
}

Value join_items(const Value& items, std::string_view separator) {
  const Value list = iterate(items);
  std::string joined;
  for (const Value& item : list.as_items()) {
    spend(8 + separator.size());
    if (&item != list.as_items().data()) joined += separator;
    joined += to_text(item);
  }
  return Value::string(joined);
}

Value call_method(const Value& self, std::string_view name, const Arguments& arguments) {
  std::optional<Value> result;
  if (self.is(Type::kString)) result = call_string_method(self.as_string(), name, arguments);
  if (self.is(Type::kDict)) result = call_dict_method(self, name, arguments);
  if (!result) self.refuse(fmt::format("an object with the method '{}', which is not supported", name));
  return *result;
}

}  // namespace bitsmith::jinja
