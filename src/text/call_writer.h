#pragma once

#include <span>
#include <string>

#include "base/function_ref.h"
#include "text/reply_parser.h"

namespace bitsmith {

// Calls as a model with this syntax writes them, and as ReplyParser reads them back. Each tag that may be a special
// token passes through `tag`. gpt-oss has no such text, since its calls are messages. The template's source settles
// which of a syntax's forms it is.
std::string write_calls(std::span<const ToolCall> calls, const ToolSyntax& syntax, std::string_view template_source,
                        FunctionRef<std::string(std::string_view)> tag);

}  // namespace bitsmith
