#pragma once

#include <bitset>
#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/function_ref.h"
#include "text/tokenizer/token_table.h"

namespace bitsmith {

inline constexpr size_t kMaxAddedTokenBytes = 1024;

struct AddedToken {
  std::string text;
  Token token = kAbsentToken;
  bool special = false;
  bool normalized = false;   // it is sought after the normalizer has run, not before
  bool single_word = false;  // it does not count inside a word
  bool strips_left = false, strips_right = false;
};

// The tokens that the files beside tokenizer.json declare.
struct DeclaredTokens {
  std::vector<AddedToken> numbered;  // in the order of their ids
  bool overrides_flags = false;      // of a numbered token that tokenizer.json has too
  std::vector<AddedToken> special;   // the begin token, the end token and so on; added only if they are missing
};

// Finds added tokens in a text, leftmost and longest first.
class AddedTokenFinder {
 public:
  void add(const AddedToken& token);
  void split(std::string_view text, FunctionRef<void(std::string_view)> on_text,
             FunctionRef<void(Token)> on_token) const;

 private:
  const AddedToken* longest_at(std::string_view text) const;

  // A trie. Node 0 is the root, and an edge's key is its node times 256 plus its byte.
  std::unordered_map<uint64_t, uint32_t> edges_;
  std::vector<int32_t> token_of_node_ = {-1};
  std::bitset<256> first_bytes_;
  std::vector<AddedToken> tokens_;
};

}  // namespace bitsmith
