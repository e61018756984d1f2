#pragma once

#include <string_view>

#include "base/json.h"

namespace bitsmith {

// Brings one record of a data set into the form {"text": ...} or {"messages": [...], "tools": [...]}.
//
//   texts:  a bare string; text (with code and test_list, if present); content; prompt + canonical_solution
//   chats:  messages (with tools); conversations of from and value; question as a list of turns (with function);
//           instruction with input and output, or with instances; question + answer; prompt + completion or response
//
// Any other layout is an error that starts with `where`.
Json standard_record(const Json& record, std::string_view where);

}  // namespace bitsmith
