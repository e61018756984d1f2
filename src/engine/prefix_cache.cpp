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

PartingPoints::PartingPoints(const Request& request, int64_t length) {
  // After the reusable tokens come only the template's own.
  ranges_.emplace(std::min(request.reusable_tokens.value_or(length), length), length, !request.reusable_tokens);
  for (const int64_t point : request.shared_prefixes) {
    if (point < length) ranges_.emplace(point, point, false);
  }
}

int64_t PartingPoints::reusable(const Request& later, int64_t shared, int64_t block) const {
  int64_t length = shared / block * block;
  for (const auto& [first, last, is_open] : ranges_) {
    if (first <= shared && !(is_open && later.reusable_tokens)) length = std::max(length, std::min(shared, last));
  }
  return length;
}

void PartingPoints::add(const PartingPoints& other) { ranges_.insert(other.ranges_.begin(), other.ranges_.end()); }

int64_t PrefixCache::reusable(const Request& request, const Request& other) const {
  if (request.cache_scope != other.cache_scope) return 0;
  return PartingPoints(other, std::ssize(other.prompt))
      .reusable(request, shared_length(request.prompt, other.prompt), block_);
}

PrefixCache::Match PrefixCache::find(const Request& request, int64_t most) {
  Match match;
  auto best = entries_.end();
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
    if (entry->scope != request.cache_scope) continue;
    const int64_t shared =
        std::min(entry->partings.reusable(request, shared_length(request.prompt, entry->tokens), block_), most);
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

void PrefixCache::insert(const Request& request, int64_t length, const SequenceState& state) {
  const auto tokens = std::span(request.prompt).first(length);
  if (state.bytes() + static_cast<int64_t>(tokens.size_bytes()) > max_bytes_) return;
  const PartingPoints partings(request, length);
  // The entry that was found is now the first. It serves as this one would, so that nothing shows that it was there.
  if (find(request, length).length == length) return entries_.front().partings.add(partings);
  Entries added;
  added.push_back({{{tokens.begin(), tokens.end()}, state}, request.cache_scope, partings});
  const auto is_continued = [&](const Entry& entry) {
    return state.can_cut_back() && entry.scope == request.cache_scope &&
           entry.partings.reusable(request, shared_length(tokens, entry.tokens), block_) == std::ssize(entry.tokens);
  };
  for (const Entry& entry : entries_) {
    if (is_continued(entry)) added.front().partings.add(entry.partings);
  }
  // All that can run out of memory comes before the counts change.
  visit_blocks(state, [&](const uint8_t* block, int64_t) { holders_.try_emplace(block, 0); });
  visit_blocks(state, [&](const uint8_t* block, int64_t bytes) { bytes_ += holders_[block]++ == 0 ? bytes : 0; });
  bytes_ += unshareable_bytes(added.front());
  // A state that can be cut back does the work of all that it continues.
  for (auto entry = entries_.begin(); entry != entries_.end();)
    entry = is_continued(*entry) ? erase(entry) : std::next(entry);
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
