#include "engine/context_lookup.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace bitsmith {

namespace {

constexpr int64_t kShortestMatch = 2, kLongestMatch = 32;
constexpr int kTableBits = 14, kPlacesTried = 64;
constexpr double kMemory = 0.97;  // a record fades, since an answer may turn from prose to quoting

size_t slot_of_last_pair(std::span<const Token> tokens) {
  const uint64_t pair =
      uint64_t{static_cast<uint32_t>(tokens[tokens.size() - 2])} << 32 | static_cast<uint32_t>(tokens.back());
  return pair * 0x9E3779B97F4A7C15 >> (64 - kTableBits);
}

size_t record_of(int64_t matched) {
  return std::bit_width(static_cast<uint64_t>(std::min(matched, kLongestMatch))) - 2;
}

}  // namespace

void ContextLookup::read(std::span<const Token> tokens, int64_t prompt_length) {
  latest_.resize(1 << kTableBits);
  for (int64_t length = std::ssize(earlier_) + 1; length <= std::ssize(tokens); ++length) {
    if (matched_ > 0) {
      const bool hit = tokens[source_++] == tokens[length - 1];
      Record& record = records_[record_of(matched_)];
      record = {record.hits * kMemory + (hit ? 1 : 0), record.tries * kMemory + 1};
      matched_ = hit ? matched_ + 1 : 0;
    }
    if (length >= std::max(prompt_length, kShortestMatch) && matched_ < kLongestMatch) find_match(tokens.first(length));
    index_last_pair(tokens.first(length));
  }
}

double ContextLookup::chance(int64_t ahead) const {
  if (matched_ == 0) return 0;
  const Record& record = records_[record_of(matched_ + ahead)];
  return record.hits / record.tries;
}

// The match in hand stays unless another is longer.
void ContextLookup::find_match(std::span<const Token> tokens) {
  int64_t place = latest_[slot_of_last_pair(tokens)];
  for (int tried = 0; place > 0 && tried < kPlacesTried; ++tried, place = earlier_[place - 1]) {
    int64_t matched = 0;
    while (matched < std::min(place, kLongestMatch) &&
           tokens[place - 1 - matched] == tokens[tokens.size() - 1 - matched])
      ++matched;
    if (matched < kShortestMatch || matched <= matched_) continue;
    source_ = place;
    matched_ = matched;
  }
}

void ContextLookup::index_last_pair(std::span<const Token> tokens) {
  earlier_.push_back(0);
  if (std::ssize(tokens) < kShortestMatch) return;
  earlier_.back() = std::exchange(latest_[slot_of_last_pair(tokens)], static_cast<int32_t>(tokens.size()));
}

}  // namespace bitsmith
