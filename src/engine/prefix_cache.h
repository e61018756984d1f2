#pragma once

#include <cstdint>
#include <list>
#include <set>
#include <span>
#include <string>
#include <tuple>
#include <unordered_map>

#include "engine/snapshot.h"

namespace bitsmith {

// The lengths at which a later prompt may part from an earlier one and still reuse every token before: after the whole
// system turn, and after the whole chat. Anywhere else it reuses whole blocks, so that what is reused says nothing of
// any one token.
class PartingPoints {
 public:
  PartingPoints(const Request& request, int64_t length);

  int64_t reusable(const Request& later, int64_t shared, int64_t block) const;
  void add(const PartingPoints& other);

 private:
  // The first and last length, and whether it is the end of a prompt that is no whole chat. Such a prompt may stop at
  // any token, so a chat that reused it would confirm a guess.
  std::set<std::tuple<int64_t, int64_t, bool>> ranges_;
};

// Snapshots of earlier prompts. The least recently used go first. Keys and values that several share count once.
class PrefixCache {
 public:
  struct Match {
    const SequenceSnapshot* snapshot = nullptr;  // valid until the cache changes
    int64_t length = 0;                          // the tokens that it saves
    int64_t shared = 0;                          // the most that any entry would save, if its state could be cut back
  };

  PrefixCache(int64_t max_bytes, int max_entries, int64_t block)
      : max_bytes_(max_bytes), max_entries_(max_entries), block_(block) {}

  // For no more than the first `most` tokens of the request's prompt.
  Match find(const Request& request, int64_t most);
  // The state is that after the first `length` tokens of its prompt.
  void insert(const Request& request, int64_t length, const SequenceState& state);
  // How much of a prompt one request could reuse, once the other has run.
  int64_t reusable(const Request& request, const Request& other) const;
  // Drops entries until it holds no more than this, beside what it shares with the states in use.
  void shrink(int64_t max_bytes, std::span<const SequenceState* const> in_use = {});

  int64_t bytes() const { return bytes_; }
  int64_t entries() const { return std::ssize(entries_); }

 private:
  struct Entry : SequenceSnapshot {
    std::string scope;
    PartingPoints partings;
  };
  using Entries = std::list<Entry>;
  Entries::iterator erase(Entries::iterator entry);
  int64_t bytes_shared_with(std::span<const SequenceState* const> states) const;

  int64_t max_bytes_, max_entries_, block_, bytes_ = 0;
  Entries entries_;                                  // most recently used first
  std::unordered_map<const uint8_t*, int> holders_;  // of each block
};

}  // namespace bitsmith
