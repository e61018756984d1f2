#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "text/reply_parser.h"

// Calls whose arguments are literals of a small language. Each function gives nothing unless it can read all the text.
namespace bitsmith {

// NAME(KEY=VALUE, ...), with commas or spaces between calls and perhaps brackets around them. Values are Python's or
// JSON's.
std::vector<ToolCall> read_python_calls(std::string_view text);
// call:NAME{KEY:VALUE,...} or call:NAME(KEY=VALUE,...), where strings stand between <|"|> marks and are not escaped.
std::vector<ToolCall> read_gemma_call(std::string_view text);
// One list, tuple or dict, as Python or as careless JSON writes it. Quotes inside a string must be escaped.
std::optional<Json> read_python_container(std::string_view text);

}  // namespace bitsmith
