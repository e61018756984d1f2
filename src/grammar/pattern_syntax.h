#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "grammar/automaton.h"

namespace bitsmith {

inline constexpr int kMaxPatternBytes = 2000;

struct PatternNode {
  enum class Kind { kCharacter, kStart, kEnd, kSequence, kChoice, kRepeat };
  Kind kind;
  std::vector<PatternNode> parts = {};
  CharacterSet characters = {};
  uint32_t least = 0;
  std::optional<uint32_t> most = {};
};

// A string must hold a match of each of `wanted`, and of none of `unwanted`.
struct ParsedPattern {
  std::vector<PatternNode> wanted, unwanted;
};

// Reads a regular expression of ECMA-262, as JSON Schema has them. Where validators differ, as on whether \W takes "é",
// it keeps the strings that all accept. Throws Unenforceable.
ParsedPattern parse_pattern(std::string_view pattern);

}  // namespace bitsmith
