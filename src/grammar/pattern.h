#pragma once

#include <string_view>

#include "grammar/automaton.h"

namespace bitsmith {

// With its repeats written out: one for each character to match, and one for each choice.
inline constexpr int kMaxPatternNodes = 16'384;

// The strings that hold a match of a schema's `pattern` anywhere, or where its anchors say. Throws Unenforceable.
Automaton pattern_automaton(std::string_view pattern);

}  // namespace bitsmith
