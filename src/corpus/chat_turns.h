#pragma once

#include <string_view>

#include "corpus/field_names.h"

namespace bitsmith {

// Appends what a data set holds to `messages`, in OpenAI's form. The value is a text, a turn, a request with its reply,
// or a list of these. A text takes `role`; in a list, texts alternate between user and assistant.
void append_turns(const Json& value, std::string_view role, Json& messages, std::string_view where,
                  Omissions& omissions);

// A list of tools, or one, or either as a JSON string, as OpenAI's list.
Json standard_tools(const Json& value, std::string_view where);

}  // namespace bitsmith
