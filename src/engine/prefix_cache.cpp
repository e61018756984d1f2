#include "engine/prefix_cache.h"

#include <algorithm>
#include <unordered_set>

namespace bitsmith {

namespace {

// Calls visit(block, bytes) for each block of keys and values.
template <class Visit>
void visit_blocks(const SequenceState& state, const Visit& visit) {
  for (const LayerState& layer : state.layers) {
    for (int64_t index = layer.cache.dropped(); index < layer.cache.blocks(); ++index) {
      visit(layer.cache.block(index), layer.cache.block_bytes());
    }
  }
}

int64_t unshareable_bytes(const SequenceSnapshot& snapshot) {
  int64_t bytes = snapshot.state.bytes() + static_cast<int64_t>(snapshot.tokens.size() * sizeof(Token));
  for (const LayerState& layer : snapshot.state.layers) bytes -= layer.cache.bytes();
  return bytes;
}

}  // namespace

PrefixCache::Match PrefixCache::find(std::span<const Token> tokens) {
  Match match;
  auto best = entries_.end();
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
    const int64_t shared = shared_length(tokens, entry->tokens);
    match.shared = std::max(match.shared, shared);
    if (shared > match.length && entry->usable_length(shared) > 0) {
      match.length = shared;
      best = entry;
    }
  }
  if (best != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, best);
    match.snapshot = &*best;
  }
  return match;
}

void PrefixCache::insert(std::span<const Token> tokens, const SequenceState& state) {
  if (state.bytes() + static_cast<int64_t>(tokens.size_bytes()) > max_bytes_) return;
  if (find(tokens).length == std::ssize(tokens)) return;
  Entries added;
  added.push_back({{tokens.begin(), tokens.end()}, state});
  // All that can run out of memory comes before the counts change.
  visit_blocks(state, [&](const uint8_t* block, int64_t) { holders_.try_emplace(block, 0); });
  visit_blocks(state, [&](const uint8_t* block, int64_t bytes) { bytes_ += holders_[block]++ == 0 ? bytes : 0; });
  bytes_ += unshareable_bytes(added.front());
  // A state that can be cut back does the work of all that it continues.
  for (auto entry = entries_.begin(); state.can_cut_back() && entry != entries_.end();) {
    entry = shared_length(tokens, entry->tokens) == std::ssize(entry->tokens) ? erase(entry) : std::next(entry);
  }
  entries_.splice(entries_.begin(), added);
  while (entries() > max_entries_) erase(std::prev(entries_.end()));
  shrink(max_bytes_);
}

void PrefixCache::shrink(int64_t max_bytes, std::span<const SequenceState* const> in_use) {
  while (!entries_.empty() && bytes_ > max_bytes && bytes_ - bytes_shared_with(in_use) > max_bytes) {
    erase(std::prev(entries_.end()));
  }
}

PrefixCache::Entries::iterator PrefixCache::erase(Entries::iterator entry) {
  bytes_ -= unshareable_bytes(*entry);
  visit_blocks(entry->state, [&](const uint8_t* block, int64_t bytes) {
    if (--holders_.at(block) > 0) return;
    holders_.erase(block);
    bytes_ -= bytes;
  });
  return entries_.erase(entry);
}

int64_t PrefixCache::bytes_shared_with(std::span<const SequenceState* const> states) const {
  std::unordered_set<const uint8_t*> counted;
  int64_t shared = 0;
  for (const SequenceState* state : states) {
    visit_blocks(*state, [&](const uint8_t* block, int64_t bytes) {
      const auto found = holders_.find(block);
      if (found != holders_.end() && found->second > 0 && counted.insert(block).second) shared += bytes;
    });
  }
  return shared;
}

}  // namespace bitsmith
