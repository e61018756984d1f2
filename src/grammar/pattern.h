#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

// Regular expressions for XGrammar, which matches them against a string's text as it is written.
namespace bitsmith {

inline constexpr int kMaxPatternBytes = 2000, kMaxPatternSize = 2000;

// How a reply spells a string.
enum class Spelling {
  kJson,
  kRaw,    // without escapes, up to a tag
  kGemma,  // the same, between its tokens for quotes
};

// Says what no grammar can hold a model to.
struct Unenforceable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct NarrowPattern {
  std::string text;
  int64_t size = 0;  // in characters to match, with repeats written out
  bool may_be_empty = false;
};

// Matches only strings that the schema's `pattern` accepts, and never a character that would end the string.
NarrowPattern narrow_pattern(std::string_view pattern, Spelling spelling);

}  // namespace bitsmith
