#include "text/tokenizer/json_scanner.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "text/utf8.h"

namespace bitsmith {

char JsonScanner::peek() {
  for (; offset_ < text_.size(); ++offset_) {
    const char c = text_[offset_];
    if (c != ' ' && c != '\n' && c != '\r' && c != '\t') return c;
  }
  return 0;
}

bool JsonScanner::accept(char wanted) {
  if (peek() != wanted) return false;
  ++offset_;
  return true;
}

void JsonScanner::expect(char wanted) {
  if (!accept(wanted)) refuse(std::string{'\'', wanted, '\''});
}

void JsonScanner::expect_end() {
  peek();
  if (offset_ != text_.size()) refuse("the end of the file");
}

void JsonScanner::each_member(FunctionRef<void(std::string_view)> read_value) {
  expect('{');
  if (accept('}')) return;
  std::string buffer;
  do {
    const std::string_view key = read_string(buffer);
    expect(':');
    read_value(key);
  } while (accept(','));
  expect('}');
}

void JsonScanner::each_element(FunctionRef<void()> read_value) {
  expect('[');
  if (accept(']')) return;
  do {
    read_value();
  } while (accept(','));
  expect(']');
}

std::string_view JsonScanner::read_string(std::string& buffer) {
  expect('"');
  buffer.clear();
  for (size_t start = offset_; offset_ < text_.size();) {
    const char c = text_[offset_++];
    if (c != '"' && c != '\\') continue;
    const std::string_view plain = text_.substr(start, offset_ - 1 - start);
    if (c == '"') return buffer.empty() ? plain : std::string_view(buffer.append(plain));
    append_utf8(buffer.append(plain), read_escape());
    start = offset_;
  }
  refuse("a closing quote");
}

char32_t JsonScanner::read_escape() {
  constexpr std::string_view kLetters = "\"\\/bfnrt", kMeanings = "\"\\/\b\f\n\r\t";
  const char letter = offset_ < text_.size() ? text_[offset_++] : '\0';
  if (const size_t index = kLetters.find(letter); index != std::string_view::npos) return kMeanings[index];
  if (letter != 'u') refuse("an escape");
  const char32_t first = read_hex();
  if (first < 0xD800 || first > 0xDFFF) return first;
  if (first > 0xDBFF || text_.substr(offset_, 2) != "\\u") refuse("a surrogate pair");
  offset_ += 2;
  const char32_t second = read_hex();
  if (second < 0xDC00 || second > 0xDFFF) refuse("a surrogate pair");
  return 0x10000 + ((first - 0xD800) << 10) + (second - 0xDC00);
}

char32_t JsonScanner::read_hex() {
  const std::string_view digits = text_.substr(offset_, 4);
  uint32_t value = 0;
  if (std::from_chars(digits.data(), digits.data() + digits.size(), value, 16).ptr - digits.data() != 4) {
    refuse("four hexadecimal digits");
  }
  offset_ += 4;
  return value;
}

int64_t JsonScanner::read_count() {
  peek();
  uint32_t value = 0;
  const auto result = std::from_chars(text_.data() + offset_, text_.data() + text_.size(), value);
  if (result.ec != std::errc{}) refuse("a token id");
  offset_ = result.ptr - text_.data();
  return value;
}

void JsonScanner::skip_string() {
  for (++offset_; offset_ < text_.size() && text_[offset_] != '"'; ++offset_) {
    if (text_[offset_] == '\\') ++offset_;
  }
  if (offset_ >= text_.size()) refuse("a closing quote");
}

std::string_view JsonScanner::skip_value() {
  peek();
  const size_t start = offset_;
  for (int64_t depth = 0; offset_ < text_.size(); ++offset_) {
    const char c = text_[offset_];
    if (c == '"') {
      skip_string();
    } else if (c == '[' || c == '{') {
      ++depth;
    } else if (c == ']' || c == '}' || c == ',') {
      if (depth == 0) return text_.substr(start, offset_ - start);
      if (c != ',') --depth;
    }
  }
  refuse("a closing bracket");
}

void JsonScanner::refuse(std::string_view wanted) const {
  fail(ErrorKind::kInput, "not valid JSON: expected {} at byte {} of {}; download the file again", wanted,
       std::min(offset_, text_.size()), text_.size());
}

}  // namespace bitsmith
