#include "base/utf8.h"

#include <algorithm>
#include <cstdint>

#include "base/scalar.h"

namespace bitsmith {

namespace {

struct Utf8Sequence {
  size_t length;  // of the character, or of the longest start of one; at least 1
  bool valid, cut;
};

Utf8Sequence sequence_at(std::string_view text, size_t offset) {
  const auto lead = static_cast<unsigned char>(text[offset]);
  if (lead < 0x80) return {1, true, false};
  if (lead < 0xC2 || lead > 0xF4) return {1, false, false};
  const size_t wanted = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
  int low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  int high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  for (size_t length = 1; length < wanted; ++length) {
    if (offset + length == text.size()) return {length, false, true};
    const auto byte = static_cast<unsigned char>(text[offset + length]);
    if (byte < low || byte > high) return {length, false, false};
    low = 0x80;
    high = 0xBF;
  }
  return {wanted, true, false};
}

}  // namespace

size_t valid_utf8_prefix(std::string_view text) {
  size_t offset = 0;
  while (offset < text.size()) {
    constexpr uint64_t kBeyondAscii = 0x8080'8080'8080'8080;
    if (offset + sizeof(uint64_t) <= text.size() &&
        (load_unaligned<uint64_t>(text.data() + offset) & kBeyondAscii) == 0) {
      offset += sizeof(uint64_t);
      continue;
    }
    const Utf8Sequence sequence = sequence_at(text, offset);
    if (!sequence.valid) break;
    offset += sequence.length;
  }
  return offset;
}

size_t incomplete_utf8_suffix(std::string_view text) {
  for (size_t length = 1; length <= std::min<size_t>(3, text.size()); ++length) {
    if (sequence_at(text, text.size() - length).cut) return length;
  }
  return 0;
}

std::string repair_utf8(std::string_view text) {
  std::string repaired;
  while (true) {
    const size_t valid = valid_utf8_prefix(text);
    repaired += text.substr(0, valid);
    if (valid == text.size()) return repaired;
    repaired += kReplacementCharacter;
    text.remove_prefix(valid + sequence_at(text, valid).length);
  }
}

char32_t next_character(std::string_view text, size_t& offset) {
  const auto lead = static_cast<unsigned char>(text[offset++]);
  if (lead < 0x80) return lead;
  int more = lead < 0xE0 ? 1 : lead < 0xF0 ? 2 : 3;
  char32_t character = lead & (0x3FU >> more);
  for (; more > 0 && offset < text.size(); --more) {
    character = (character << 6) | (static_cast<unsigned char>(text[offset++]) & 0x3FU);
  }
  return character;
}

char32_t previous_character(std::string_view text, size_t& offset) {
  --offset;
  while (offset > 0 && is_utf8_continuation(text[offset])) --offset;
  size_t start = offset;
  return next_character(text, start);
}

void append_utf8(std::string& text, char32_t character) {
  if (character < 0x80) {
    text += static_cast<char>(character);
    return;
  }
  const int more = character < 0x800 ? 1 : character < 0x10000 ? 2 : 3;
  text += static_cast<char>((0xFF80U >> more) | (character >> (6 * more)));
  for (int i = more - 1; i >= 0; --i) text += static_cast<char>(0x80 | ((character >> (6 * i)) & 0x3F));
}

size_t count_characters(std::string_view text) {
  return text.size() - std::count_if(text.begin(), text.end(), is_utf8_continuation);
}

bool is_unicode_space(char32_t character) {
  if (character < 0x80) return character == ' ' || (character >= '\t' && character <= '\r');
  return character == 0x85 || character == 0xA0 || character == 0x1680 ||
         (character >= 0x2000 && character <= 0x200A) || character == 0x2028 || character == 0x2029 ||
         character == 0x202F || character == 0x205F || character == 0x3000;
}

}  // namespace bitsmith
