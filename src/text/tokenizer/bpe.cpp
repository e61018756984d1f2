#include "text/tokenizer/bpe.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <functional>

#include "base/utf8.h"

namespace bitsmith {

MergeTable::MergeTable(const std::vector<Merge>& merges) : slots_(std::bit_ceil(2 * merges.size() + 1)) {
  for (const Merge& merge : merges) slots_[slot_of(merge.left, merge.right)] = merge;
}

size_t MergeTable::slot_of(Token left, Token right) const {
  const size_t mask = slots_.size() - 1;
  const uint64_t key = (static_cast<uint64_t>(left) << 24) | static_cast<uint64_t>(right);
  for (size_t index = ((key * 0x9E3779B97F4A7C15) >> 36) & mask;; index = (index + 1) & mask) {
    const Merge& slot = slots_[index];
    if (slot.left == kAbsentToken || (slot.left == left && slot.right == right)) return index;
  }
}

const Merge* MergeTable::find(Token left, Token right) const {
  const Merge& slot = slots_[slot_of(left, right)];
  return slot.left == kAbsentToken ? nullptr : &slot;
}

void WordEncoder::encode(std::string_view word, std::vector<Token>& tokens) {
  if (const Token whole = model_.ignore_merges ? model_.vocabulary.find(word) : kAbsentToken; whole != kAbsentToken) {
    tokens.push_back(whole);
    return;
  }
  split_into_symbols(word);
  const auto count = static_cast<int32_t>(symbols_.size());
  for (int32_t position = 0; position < count; ++position) offer(position);
  while (!heap_.empty()) {
    std::pop_heap(heap_.begin(), heap_.end(), std::greater<>());
    const Candidate best = heap_.back();
    heap_.pop_back();
    const Merge* merge = merge_at(best.position);
    if (merge == nullptr || merge->result != best.result) continue;  // a neighbour has changed since

    Symbol& left = symbols_[best.position];
    Symbol& right = symbols_[left.next];
    left = {best.result, left.previous, right.next};
    right.token = kAbsentToken;
    if (left.next < count) symbols_[left.next].previous = best.position;
    if (left.previous >= 0) offer(left.previous);
    offer(best.position);
  }
  for (int32_t position = 0; position < count; position = symbols_[position].next) {
    tokens.push_back(symbols_[position].token);
  }
}

void WordEncoder::split_into_symbols(std::string_view word) {
  symbols_.clear();
  bool unknown_waits = false;
  for (size_t end = 0; end < word.size();) {
    const size_t start = end;
    next_character(word, end);
    const std::string_view character = word.substr(start, end - start);
    if (const Token token = model_.vocabulary.find(character); token != kAbsentToken) {
      if (unknown_waits) push_symbol(model_.unknown);
      unknown_waits = false;
      push_symbol(token);
    } else if (!push_byte_symbols(character) && model_.unknown != kAbsentToken) {
      if (unknown_waits && !model_.fuse_unknown) push_symbol(model_.unknown);
      unknown_waits = true;
    }
  }
  if (unknown_waits) push_symbol(model_.unknown);
}

bool WordEncoder::push_byte_symbols(std::string_view character) {
  if (!model_.byte_fallback) return false;
  std::array<Token, 4> bytes{};
  for (size_t i = 0; i < character.size(); ++i) {
    bytes[i] = model_.vocabulary.find(fmt::format("<0x{:02X}>", static_cast<unsigned char>(character[i])));
    if (bytes[i] == kAbsentToken) return false;
  }
  for (size_t i = 0; i < character.size(); ++i) push_symbol(bytes[i]);
  return true;
}

void WordEncoder::push_symbol(Token token) {
  const auto position = static_cast<int32_t>(symbols_.size());
  symbols_.push_back({token, position - 1, position + 1});
}

const Merge* WordEncoder::merge_at(int32_t position) const {
  const Symbol& left = symbols_[position];
  if (left.token == kAbsentToken || left.next == std::ssize(symbols_)) return nullptr;
  return model_.merges.find(left.token, symbols_[left.next].token);
}

void WordEncoder::offer(int32_t position) {
  if (const Merge* merge = merge_at(position)) {
    heap_.push_back({merge->rank, position, merge->result});
    std::push_heap(heap_.begin(), heap_.end(), std::greater<>());
  }
}

}  // namespace bitsmith
