#include "text/jinja/printing.h"

#include <fmt/format.h>
#include <utf8proc.h>

#include <algorithm>
#include <cmath>

#include "base/utf8.h"
#include "text/guard.h"
#include "text/jinja/budget.h"

namespace bitsmith::jinja {

namespace {

void put(std::string& out, std::string_view text) {
  spend(text.size() + 1);
  out += text;
}

std::string number_text(const Value& number) {
  spend(kStepCost);
  if (number.is_integer()) return std::to_string(number.as_integer());
  if (!number.label().empty()) return std::string(number.label());
  if (std::isnan(number.as_real())) return "nan";
  const std::string text = fmt::format("{}", number.as_real());
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

bool is_printable(char32_t character) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(character));
  return character == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

// Python's letter for the characters of `plain`, after a backslash. False for any other character.
bool put_short_escape(std::string& out, char32_t character, std::string_view plain, std::string_view letters) {
  const size_t index = character < 0x80 ? plain.find(static_cast<char>(character)) : std::string_view::npos;
  if (index != std::string_view::npos) put(out, std::string{'\\', letters[index]});
  return index != std::string_view::npos;
}

void put_python_string(std::string& out, std::string_view text) {
  spend(text.size());
  const bool use_double = text.find('\'') != std::string_view::npos && text.find('"') == std::string_view::npos;
  out += use_double ? '"' : '\'';
  for (size_t offset = 0; offset < text.size();) {
    const uint32_t character = next_character(text, offset);
    if (put_short_escape(out, character, use_double ? "\\\n\r\t" : "\\\n\r\t'", "\\nrt'")) continue;
    if (is_printable(character) || character == kGuardCharacter) {
      append_utf8(out, character);
    } else if (character < 0x100) {
      put(out, fmt::format("\\x{:02x}", character));
    } else {
      put(out, character < 0x10000 ? fmt::format("\\u{:04x}", character) : fmt::format("\\U{:08x}", character));
    }
  }
  out += use_double ? '"' : '\'';
}

void put_python(std::string& out, const Value& value) {
  spend(kStepCost);
  const char* separator = "";
  if (value.is(Type::kString)) {
    put_python_string(out, value.as_string());
  } else if (value.is_list()) {
    out += value.is(Type::kList) ? '[' : '(';
    for (const Value& item : value.as_items()) put_python(out.append(std::exchange(separator, ", ")), item);
    out += value.is(Type::kList) ? "]" : length_of(value) == 1 ? ",)" : ")";
  } else if (value.is(Type::kDict)) {
    out += '{';
    for (const auto& [key, item] : value.as_members()) {
      put_python(out.append(std::exchange(separator, ", ")), key);
      put_python(out.append(": "), item);
    }
    out += '}';
  } else if (value.is(Type::kBoolean)) {
    out += is_true(value) ? "True" : "False";
  } else if (value.is_nothing()) {
    out += value.is(Type::kNone) ? "None" : "Undefined";
  } else if (value.is_number()) {
    out += number_text(value);
  } else {
    value.refuse("text");
  }
}

void put_json_string(std::string& out, std::string_view text, bool ascii_only) {
  spend(text.size());
  out += '"';
  for (size_t offset = 0; offset < text.size();) {
    const uint32_t character = next_character(text, offset);
    if (put_short_escape(out, character, "\"\\\n\r\t\b\f", "\"\\nrtbf")) continue;
    if (character >= 0x20 && (character < 0x7F || !ascii_only || character == kGuardCharacter)) {
      append_utf8(out, character);
    } else if (character < 0x10000) {
      put(out, fmt::format("\\u{:04x}", character));
    } else {
      put(out, fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (character >> 10), 0xDC00 + (character & 0x3FF)));
    }
  }
  out += '"';
}

std::string json_scalar(const Value& value) {
  if (value.is(Type::kNone)) return "null";
  if (value.is(Type::kBoolean)) return is_true(value) ? "true" : "false";
  if (!value.is_number()) value.refuse("JSON");
  const std::string text = number_text(value);
  return text == "nan" ? "NaN" : text.ends_with("inf") ? (text[0] == '-' ? "-Infinity" : "Infinity") : text;
}

void put_json(std::string& out, const Value& value, const JsonStyle& style, int depth) {
  spend(kStepCost);
  if (value.is(Type::kString)) return put_json_string(out, value.as_string(), style.ascii_only);
  if (!value.is_list() && !value.is(Type::kDict)) return put(out, json_scalar(value));

  const auto break_line = [&](int levels) {
    if (!style.indent) return;
    out += '\n';
    for (int level = 0; level < levels; ++level) put(out, *style.indent);
  };
  Items items = value.is_list() ? value.as_items() : pairs_of(value);
  if (style.sort_keys && !value.is_list()) std::stable_sort(items.begin(), items.end(), is_less);
  out += value.is_list() ? '[' : '{';
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) put(out, style.after_item);
    break_line(depth + 1);
    if (!value.is_list()) {
      const Value& key = items[i].as_items()[0];
      put_json_string(out, key.is(Type::kString) ? key.as_string() : json_scalar(key), style.ascii_only);
      put(out, style.after_key);
    }
    put_json(out, value.is_list() ? items[i] : items[i].as_items()[1], style, depth + 1);
  }
  if (!items.empty()) break_line(depth);
  out += value.is_list() ? ']' : '}';
}

}  // namespace

std::string to_text(const Value& value) {
  std::string text;
  if (value.is(Type::kString)) {
    put(text, value.as_string());
  } else if (!value.is(Type::kUndefined)) {
    put_python(text, value);
  }
  return text;
}

std::string to_json_text(const Value& value, const JsonStyle& style) {
  std::string text;
  put_json(text, value, style, 0);
  return text;
}

}  // namespace bitsmith::jinja
