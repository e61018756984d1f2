#pragma once

#include <string_view>

#include "text/jinja/value.h"

// Python's two ways to fill in a string. A field that is not supported is an error that quotes it.
namespace bitsmith::jinja {

// text.format(arguments), for fields that are empty, a number or a name, with at most a precision such as :.2f.
Value format_with_braces(std::string_view text, const Arguments& arguments);
// text % values, for %s, %d, %f and %.2f, each with an optional (name).
Value format_with_percent(std::string_view text, const Value& values);

}  // namespace bitsmith::jinja
