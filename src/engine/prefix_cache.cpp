#include "engine/prefix_cache.h"

#include <algorithm>

namespace bitsmith {

PrefixCache::Match PrefixCache::find(std::span<const Token> tokens) {
  Match match;
  auto best = entries_.end();
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
    const int64_t shared = std::ranges::mismatch(tokens, entry->tokens).in1 - tokens.begin();
    match.shared = std::max(match.shared, shared);
    if (shared == std::ssize(entry->tokens) && shared > match.length) {
      match.length = shared;
      best = entry;
    }
  }
  if (best != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, best);
    match.state = &best->state;
  }
  return match;
}

void PrefixCache::insert(std::span<const Token> tokens, const SequenceState& state) {
  const int64_t bytes = state.bytes() + static_cast<int64_t>(tokens.size_bytes());
  if (bytes > max_bytes_ || find(tokens).length == std::ssize(tokens)) return;
  while (bytes_ + bytes > max_bytes_ || entries() >= max_entries_) {
    bytes_ -= entries_.back().bytes;
    entries_.pop_back();
  }
  entries_.push_front({{tokens.begin(), tokens.end()}, state, bytes});
  bytes_ += bytes;
}

}  // namespace bitsmith
