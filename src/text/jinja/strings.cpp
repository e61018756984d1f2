#include "text/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/utf8.h"
#include "text/jinja/budget.h"
#include "text/jinja/formatting.h"
#include "text/jinja/printing.h"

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

Items split_from_right(std::string_view text, const std::string& mark, int64_t cuts) {
  if (mark.empty()) fail(ErrorKind::kInput, "an empty string was used as a separator");
  spend(text.size() * mark.size());
  Items parts;
  for (size_t found = 0; std::ssize(parts) != cuts && (found = text.rfind(mark)) != std::string_view::npos;) {
    parts.push_back(Value::string(text.substr(found + mark.size())));
    text = text.substr(0, found);
  }
  parts.push_back(Value::string(text));
  std::ranges::reverse(parts);
  return parts;
}

Items split_lines(std::string_view text) {
  constexpr std::u32string_view kBreaks = U"\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029";
  spend(text.size());
  Items lines;
  size_t start = 0;
  for (size_t at = 0; at < text.size();) {
    const size_t end = at;
    if (kBreaks.find(next_character(text, at)) == std::u32string_view::npos) continue;
    if (text.substr(end).starts_with("\r\n")) ++at;
    lines.push_back(Value::string(text.substr(start, end - start)));
    start = at;
  }
  if (start < text.size()) lines.push_back(Value::string(text.substr(start)));
  return lines;
}

// The methods that look for one piece of text.
std::optional<Value> search_text(std::string_view text, std::string_view name, const Value& wanted) {
  if (name == "count") return Value::integer(std::ssize(split_text(text, wanted, -1)) - 1);
  const bool finds = name == "find" || name == "rfind" || name == "index";
  if (!finds && name != "partition" && name != "rpartition" && name != "removeprefix" && name != "removesuffix")
    return {};
  const std::string& mark = wanted.as_string();
  if (name == "removeprefix") return Value::string(text.substr(text.starts_with(mark) ? mark.size() : 0));
  if (name == "removesuffix")
    return Value::string(text.substr(0, text.size() - (text.ends_with(mark) ? mark.size() : 0)));
  const bool from_right = name.starts_with('r');
  if (from_right) spend(text.size() * mark.size());
  const size_t found = from_right ? text.rfind(mark) : find_text(text, mark);
  const bool absent = found == std::string_view::npos;
  if (absent && name == "index") fail(ErrorKind::kInput, "index() did not find its text");
  if (finds) return Value::integer(absent ? -1 : static_cast<int64_t>(count_characters(text.substr(0, found))));
  const size_t start = !absent ? found : from_right ? 0 : text.size(), end = absent ? start : start + mark.size();
  return Value::list(
      {Value::string(text.substr(0, start)), Value::string(absent ? "" : mark), Value::string(text.substr(end))},
      Type::kTuple);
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
  if (name == "rsplit") {
    return Value::list(split_from_right(text, first.as_string(), arguments.get(1, "maxsplit", all).as_integer()));
  }
  if (name == "splitlines" && arguments.positional.empty() && arguments.named.empty())
    return Value::list(split_lines(text));
  if (name == "format") return format_with_braces(text, arguments);
  if (name == "isspace") return Value::boolean(!text.empty() && strip(text, Ends::kLeft).empty());
  if (name == "join") return join_items(first, text);
  if (name == "replace") {
    const int64_t count = arguments.get(2, "count", all).as_integer();
    return join_items(Value::list(split_text(text, Value::string(first.as_string()), count)),
                      arguments.get(1, "new").as_string());
  }
  if (arguments.positional.size() != 1) return std::nullopt;
  if (name == "startswith" || name == "endswith") return Value::boolean(has_affix(text, first, name == "startswith"));
  return search_text(text, name, first);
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
  if (self.is(Type::kLoop) && name == "cycle" && !arguments.positional.empty()) {
    result = arguments.positional[self.position() % arguments.positional.size()];
  }
  if (!result) self.refuse(fmt::format("an object with the method '{}', which is not supported", name));
  return *result;
}

}  // namespace bitsmith::jinja
