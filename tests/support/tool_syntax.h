#pragma once

#include <algorithm>

#include "text/tool_syntax.h"

namespace bitsmith::testing {

// A name that is not in the table fails to compile.
consteval ToolSyntax syntax_of(std::string_view name) {
  return *std::ranges::find(kToolSyntaxes, name, &ToolSyntax::name);
}

}  // namespace bitsmith::testing
