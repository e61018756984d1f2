#pragma once

#include <optional>

#include "base/json.h"
#include "grammar/automaton.h"

namespace bitsmith {

// Whether a schema has a pattern, or one of the formats that are enforced.
bool has_pattern_or_format(const Json& schema);

// The strings of these lengths that keep to its pattern and format. It throws Unenforceable if there are none.
Automaton string_automaton(const Json& schema, int64_t least, std::optional<int64_t> most);

}  // namespace bitsmith
