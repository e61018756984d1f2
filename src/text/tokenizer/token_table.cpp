#include "text/tokenizer/token_table.h"

#include <functional>
#include <utility>

#include "base/error.h"
#include "text/tokenizer.h"

namespace bitsmith {

namespace {

uint32_t hash_name(std::string_view name) { return static_cast<uint32_t>(std::hash<std::string_view>{}(name)); }

}  // namespace

void TokenStrings::set(Token token, std::string_view text) {
  if (token >= size()) spans_.resize(static_cast<size_t>(token) + 1);
  spans_[token] = {static_cast<uint32_t>(text_.size()), static_cast<uint32_t>(text.size())};
  text_ += text;
}

void TokenTable::add(std::string_view name, int64_t id) {
  if (id > kMaxTokenId) fail(ErrorKind::kInput, "token id {} is past the limit of {}", id, kMaxTokenId);
  const auto token = static_cast<Token>(id);
  if (2 * static_cast<size_t>(count_) >= slots_.size()) grow();
  const uint32_t hash = hash_name(name);
  Slot& slot = slots_[slot_of(name, hash)];
  if (slot.token != kAbsentToken || !names_[token].empty()) {
    fail(ErrorKind::kInput, "the vocabulary repeats token \"{}\" or its id {}", name.substr(0, 80), id);
  }
  slot = {hash, token};
  names_.set(token, name);
  ++count_;
}

Token TokenTable::find(std::string_view name) const { return slots_[slot_of(name, hash_name(name))].token; }

size_t TokenTable::slot_of(std::string_view name, uint32_t hash) const {
  const size_t mask = slots_.size() - 1;
  for (size_t index = hash & mask;; index = (index + 1) & mask) {
    const Slot& slot = slots_[index];
    if (slot.token == kAbsentToken || (slot.hash == hash && names_[slot.token] == name)) return index;
  }
}

void TokenTable::grow() {
  for (const Slot& slot : std::exchange(slots_, std::vector<Slot>(2 * slots_.size()))) {
    if (slot.token != kAbsentToken) slots_[slot_of(names_[slot.token], slot.hash)] = slot;
  }
}

}  // namespace bitsmith
