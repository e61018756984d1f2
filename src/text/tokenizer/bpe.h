#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "text/tokenizer/token_table.h"

namespace bitsmith {

struct Merge {
  Token left = kAbsentToken, right = kAbsentToken, result = kAbsentToken;
  int32_t rank = 0;
};

// The pairs that merge, found by their two tokens.
class MergeTable {
 public:
  explicit MergeTable(const std::vector<Merge>& merges = {});
  const Merge* find(Token left, Token right) const;

 private:
  size_t slot_of(Token left, Token right) const;

  std::vector<Merge> slots_;
};

struct BpeModel {
  TokenTable vocabulary;
  MergeTable merges;
  Token unknown = kAbsentToken;
  bool fuse_unknown = false;   // a run of unknown characters is one token
  bool byte_fallback = false;  // an unknown character is spelled <0xNN>
  bool ignore_merges = false;  // a word that is in the vocabulary is taken whole
};

// Encodes words in O(n log n), reusing its memory from one to the next.
class WordEncoder {
 public:
  explicit WordEncoder(const BpeModel& model) : model_(model) {}
  void encode(std::string_view word, std::vector<Token>& tokens);

 private:
  struct Symbol {
    Token token;  // kAbsentToken once merged into the one before
    int32_t previous, next;
  };
  struct Candidate {
    int32_t rank, position;
    Token result;
    bool operator>(const Candidate& other) const {
      return rank != other.rank ? rank > other.rank : position > other.position;
    }
  };
  void split_into_symbols(std::string_view word);
  bool push_byte_symbols(std::string_view character);
  void push_symbol(Token token);
  const Merge* merge_at(int32_t position) const;
  void offer(int32_t position);

  const BpeModel& model_;
  std::vector<Symbol> symbols_;
  std::vector<Candidate> heap_;
};

}  // namespace bitsmith
