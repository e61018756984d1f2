#include "text/jinja/formatting.h"

#include <cmath>
#include <optional>

#include "base/error.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "text/jinja/budget.h"
#include "text/jinja/printing.h"

namespace bitsmith::jinja {

namespace {

[[noreturn]] void refuse_field(std::string_view field) {
  fail(ErrorKind::kInput, "the field '{}' of a format has no value or is not supported",
       repair_utf8(field.substr(0, 40)));
}

std::string converted(const Value& value, std::string_view conversion) {
  constexpr size_t kMostDigits = 100;
  if (conversion.empty() || conversion == "s") return to_text(value);
  if (conversion == "d") {
    return value.is_integer() ? fmt::format("{}", value.as_integer())
                              : fmt::format("{:.0f}", std::trunc(value.as_real()) + 0.0);
  }
  std::optional<size_t> digits;
  if (conversion == "f") digits = 6;
  if (conversion.starts_with('.') && conversion.ends_with('f'))
    digits = parse_integer<size_t>(conversion.substr(1, conversion.size() - 2));
  if (!digits || *digits > kMostDigits) refuse_field(conversion);
  spend(kStepCost + *digits);
  return fmt::format("{:.{}f}", value.as_real(), *digits);
}

}  // namespace

Value format_with_braces(std::string_view text, const Arguments& arguments) {
  spend(text.size());
  std::string out;
  for (size_t at = 0, next = 0; at < text.size(); ++at) {
    const bool is_brace = text[at] == '{' || text[at] == '}';
    if (!is_brace || (at + 1 < text.size() && text[at + 1] == text[at])) {
      out += text[is_brace ? ++at : at];
      continue;
    }
    const size_t end = text.find('}', at);
    if (end == at || end == std::string_view::npos) refuse_field(text.substr(at));
    const std::string_view field = text.substr(at + 1, end - at - 1), name = field.substr(0, field.find(':'));
    const std::optional<size_t> index = name.empty() ? std::optional(next++) : parse_integer<size_t>(name);
    const Value* value = find_member(arguments.named, name);
    if (index && *index < arguments.positional.size()) value = &arguments.positional[*index];
    if (value == nullptr) refuse_field(field);
    out += converted(*value, field.substr(std::min(name.size() + 1, field.size())));
    at = end;
  }
  return Value::string(out);
}

Value format_with_percent(std::string_view text, const Value& values) {
  spend(text.size());
  const Items items = values.is(Type::kTuple) ? values.as_items() : Items{values};
  std::string out;
  size_t next = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] != '%' || text.substr(at).starts_with("%%")) {
      out += text[text[at] == '%' ? ++at : at];
      continue;
    }
    const bool named = text.substr(at).starts_with("%(");
    const size_t before = named ? text.find(')', at) : at;
    const size_t end = before == std::string_view::npos ? before : text.find_first_not_of(".0123456789", before + 1);
    if (end == std::string_view::npos || (!named && next == items.size())) refuse_field(text.substr(at));
    const Value* value =
        named ? find_member(values.as_members(), text.substr(at + 2, before - at - 2)) : &items[next++];
    if (value == nullptr) refuse_field(text.substr(at));
    out += converted(*value, text.substr(before + 1, end - before));
    at = end;
  }
  if (next < items.size() && !values.is(Type::kDict) && !values.is(Type::kList)) {
    fail(ErrorKind::kInput, "a format has fewer fields than values");
  }
  return Value::string(out);
}

}  // namespace bitsmith::jinja
