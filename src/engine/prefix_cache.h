#pragma once

#include <cstdint>
#include <list>
#include <span>
#include <unordered_map>

#include "engine/snapshot.h"

namespace bitsmith {

// Snapshots of earlier prompts. The least recently used go first. Keys and values that several share count once.
class PrefixCache {
 public:
  struct Match {
    const SequenceSnapshot* snapshot = nullptr;  // valid until the cache changes
    int64_t length = 0;                          // the tokens that it saves
    int64_t shared = 0;                          // the longest start in common with any entry, usable or not
  };

  PrefixCache(int64_t max_bytes, int max_entries) : max_bytes_(max_bytes), max_entries_(max_entries) {}

  Match find(std::span<const Token> tokens);
  void insert(std::span<const Token> tokens, const SequenceState& state);
  // Drops entries until it holds no more than this, beside what it shares with the states in use.
  void shrink(int64_t max_bytes, std::span<const SequenceState* const> in_use = {});

  int64_t bytes() const { return bytes_; }
  int64_t entries() const { return std::ssize(entries_); }

 private:
  using Entries = std::list<SequenceSnapshot>;
  Entries::iterator erase(Entries::iterator entry);
  int64_t bytes_shared_with(std::span<const SequenceState* const> states) const;

  int64_t max_bytes_, max_entries_, bytes_ = 0;
  Entries entries_;                                  // most recently used first
  std::unordered_map<const uint8_t*, int> holders_;  // of each block
};

}  // namespace bitsmith
