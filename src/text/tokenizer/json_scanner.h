#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/function_ref.h"

namespace bitsmith {

// Walks JSON without building it. A vocabulary and its merges are most of a million short strings, and loading them is
// part of every wait for a first token. The text must be valid UTF-8.
class JsonScanner {
 public:
  explicit JsonScanner(std::string_view text, size_t offset = 0) : text_(text), offset_(offset) {}

  size_t offset() const { return offset_; }
  // The next character that is not white space, or 0 at the end.
  char peek();
  void expect(char wanted);
  void expect_end();

  // The callbacks must read or skip one value.
  void each_member(FunctionRef<void(std::string_view key)> read_value);
  void each_element(FunctionRef<void()> read_value);
  // A view of the text itself, or of `buffer` if the string has escapes.
  std::string_view read_string(std::string& buffer);
  int64_t read_count();
  // Gives the value's text. Only its brackets and quotes are checked.
  std::string_view skip_value();

 private:
  bool accept(char wanted);
  void skip_string();
  char32_t read_escape();
  char32_t read_hex();
  [[noreturn]] void refuse(std::string_view wanted) const;

  std::string_view text_;
  size_t offset_;
};

}  // namespace bitsmith
