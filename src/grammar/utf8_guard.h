#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "text/tokenizer.h"

namespace bitsmith {

// XGrammar takes overlong forms and surrogates for characters. As text each becomes several U+FFFD, which would break a
// length or a pattern.
class Utf8Guard {
 public:
  explicit Utf8Guard(Tokenizer tokenizer);

  std::span<const Token> ruled_out_after(std::optional<Token> last) const;

 private:
  Tokenizer tokenizer_;
  // After any byte, and then after each of the four that limit the next.
  std::array<std::vector<Token>, 5> ruled_out_;
};

}  // namespace bitsmith
