#pragma once

#include <array>
#include <span>
#include <vector>

#include "base/types.h"

namespace bitsmith {

// Guesses that a sequence goes on as it did where its last tokens stood before. Every token of the answer shows for
// free whether the guess would have been right, so it knows how far to trust a match of each length.
class ContextLookup {
 public:
  // Reads on to the end of `tokens`, which begin with all that it has read.
  void read(std::span<const Token> tokens, int64_t prompt_length);

  // Where the tokens to copy start.
  int64_t source() const { return source_; }
  // That the token `ahead` of the next is right, if those before it are. 0 without a match.
  double chance(int64_t ahead) const;

 private:
  struct Record {
    double hits, tries;
  };
  // By the bits of a match's length: 2 or 3 tokens, 4 to 7, and so on. They start from what is usual.
  using Records = std::array<Record, 5>;

  void find_match(std::span<const Token> tokens);
  void index_last_pair(std::span<const Token> tokens);

  Records records_{{{1, 4}, {2, 4}, {3, 4}, {3.6, 4}, {3.8, 4}}};
  // Chains of the places that follow the same two tokens, the latest first. 0 ends one.
  std::vector<int32_t> latest_, earlier_;
  int64_t source_ = 0, matched_ = 0;
};

}  // namespace bitsmith
