#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/types.h"

namespace bitsmith {

inline constexpr Token kAbsentToken = -1;

// A string for each id, all in one block of memory.
class TokenStrings {
 public:
  void set(Token token, std::string_view text);
  // Empty for an id that was never set.
  std::string_view operator[](Token token) const {
    if (token < 0 || token >= size()) return {};
    return {text_.data() + spans_[token].offset, spans_[token].length};
  }
  int size() const { return static_cast<int>(spans_.size()); }

 private:
  struct Span {
    uint32_t offset = 0, length = 0;
  };
  std::string text_;
  std::vector<Span> spans_;
};

// Token names and ids, both ways.
class TokenTable {
 public:
  // A repeated name or id is an error.
  void add(std::string_view name, int64_t id);
  Token find(std::string_view name) const;
  const TokenStrings& names() const { return names_; }
  int count() const { return count_; }

 private:
  struct Slot {
    uint32_t hash = 0;
    Token token = kAbsentToken;
  };
  size_t slot_of(std::string_view name, uint32_t hash) const;
  void grow();

  TokenStrings names_;
  std::vector<Slot> slots_ = std::vector<Slot>(1024);
  int count_ = 0;
};

}  // namespace bitsmith
