#pragma once

#include "grammar/schema.h"
#include "text/tool_syntax.h"

namespace bitsmith {

// The structural tag of a call's arguments, as a model with this syntax writes them and ReplyParser reads them.
Json arguments_tag(const Json& parameters, const ToolSyntax& syntax, SchemaOptions options, SchemaSet& set);

}  // namespace bitsmith
