#pragma once

#include <optional>
#include <string>

#include "text/jinja/value.h"

namespace bitsmith::jinja {

// Python's str().
std::string to_text(const Value& value);

struct JsonStyle {
  std::optional<std::string> indent;
  std::string after_item = ", ", after_key = ": ";
  bool ascii_only = false, sort_keys = false;
};

// Python's json.dumps().
std::string to_json_text(const Value& value, const JsonStyle& style);

}  // namespace bitsmith::jinja
