#pragma once

#include <string>

#include "text/tokenizer.h"

namespace bitsmith {

// Turns tokens into text as they arrive. Each piece is valid UTF-8, and joined they equal Tokenizer::decode.
class Detokenizer {
 public:
  explicit Detokenizer(Tokenizer tokenizer, SkipSpecial skip = SkipSpecial::kNo);

  // Holds back the bytes of a character that is not yet whole.
  std::string add(Token token);
  // What was held back; a cut character becomes U+FFFD.
  std::string finish();

 private:
  Tokenizer tokenizer_;
  SkipSpecial skip_;
  std::string pending_;
  int spaces_to_strip_;
  bool first_ = true;
};

}  // namespace bitsmith
