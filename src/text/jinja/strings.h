#pragma once

#include <string>
#include <string_view>

#include "text/jinja/value.h"

// Python's string operations, over valid UTF-8.
namespace bitsmith::jinja {

enum class Ends { kLeft, kRight, kBoth };

// Removes the characters of the string `characters`, or white space if it is none or undefined.
std::string_view strip(std::string_view text, Ends ends, const Value& characters = {});
// In linear time. Gives npos if it is absent.
size_t find_text(std::string_view text, std::string_view wanted);
Value join_items(const Value& items, std::string_view separator);

// Calls a method of a string or a mapping. One that is not supported is an error that names it.
Value call_method(const Value& self, std::string_view name, const Arguments& arguments);

}  // namespace bitsmith::jinja
