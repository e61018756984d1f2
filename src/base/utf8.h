#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace bitsmith {

inline constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

// The offset of the first byte that is not part of a valid character, or the size if there is none.
size_t valid_utf8_prefix(std::string_view text);
inline bool is_valid_utf8(std::string_view text) { return valid_utf8_prefix(text) == text.size(); }
// How many bytes at the end begin a character that more bytes could complete.
size_t incomplete_utf8_suffix(std::string_view text);
// Each broken sequence becomes one U+FFFD, as in Python and Rust.
std::string repair_utf8(std::string_view text);

// The rest take valid UTF-8.
inline bool is_utf8_continuation(char byte) { return (static_cast<unsigned char>(byte) & 0xC0) == 0x80; }
// Reads the character at `offset` and moves past it.
char32_t next_character(std::string_view text, size_t& offset);
// Moves `offset` back over one character and reads it.
char32_t previous_character(std::string_view text, size_t& offset);
void append_utf8(std::string& text, char32_t character);
size_t count_characters(std::string_view text);
// Unicode's White_Space property.
bool is_unicode_space(char32_t character);

}  // namespace bitsmith
