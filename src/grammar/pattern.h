#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

// Regular expressions for XGrammar, which matches them against a string's text as it is written.
namespace bitsmith {

inline constexpr int kMaxPatternBytes = 2000, kMaxPatternSize = 5000;

// How a reply spells a string.
enum class Spelling {
  kJson,
  kRaw,  // without escapes, up to a tag
};

// Says what no grammar can hold a model to.
struct Unenforceable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Matches only strings that the schema's `pattern` accepts, and never a character that would end the string.
std::string narrow_pattern(std::string_view pattern, Spelling spelling);

// The same for a number of characters.
std::string length_pattern(int64_t least, std::optional<int64_t> most, Spelling spelling);

}  // namespace bitsmith
