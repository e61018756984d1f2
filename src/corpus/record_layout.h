#pragma once

#include <string_view>

#include "corpus/field_names.h"

namespace bitsmith {

// One record of a data set, in a layout of docs/data.md, as a string of text, as {"messages": [...], "tools": [...]},
// or as null if the row is empty. Any other layout is an error that starts with `where`.
Json standard_record(const Json& record, std::string_view where, Omissions& omissions);

}  // namespace bitsmith
