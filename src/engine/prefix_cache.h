#pragma once

#include <cstdint>
#include <list>
#include <span>
#include <vector>

#include "model/forward.h"

namespace bitsmith {

// Snapshots of sequence state, each with the tokens that made it. Recurrent state cannot be cut back, so a snapshot
// serves only prompts that start with all of its tokens. The least recently used go first.
class PrefixCache {
 public:
  struct Match {
    const SequenceState* state = nullptr;  // valid until the next insert
    int64_t length = 0;                    // the tokens in `state`
    int64_t shared = 0;                    // the longest start in common with any entry, usable or not
  };

  PrefixCache(int64_t max_bytes, int max_entries) : max_bytes_(max_bytes), max_entries_(max_entries) {}

  Match find(std::span<const Token> tokens);
  void insert(std::span<const Token> tokens, const SequenceState& state);

  int64_t bytes() const { return bytes_; }
  int64_t entries() const { return std::ssize(entries_); }

 private:
  struct Entry {
    std::vector<Token> tokens;
    SequenceState state;
    int64_t bytes;
  };

  int64_t max_bytes_, max_entries_, bytes_ = 0;
  std::list<Entry> entries_;  // most recently used first
};

}  // namespace bitsmith
