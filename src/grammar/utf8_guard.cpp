#include "grammar/utf8_guard.h"

#include <algorithm>

namespace bitsmith {

namespace {

struct SecondByte {
  uint8_t lead, least, most;
};
constexpr std::array<SecondByte, 5> kSecondBytes = {
    {{0, 0, 0xFF}, {0xE0, 0xA0, 0xBF}, {0xED, 0x80, 0x9F}, {0xF0, 0x90, 0xBF}, {0xF4, 0x80, 0x8F}}};

size_t second_byte_rule(uint8_t lead) {
  return (std::ranges::find(kSecondBytes, lead, &SecondByte::lead) - kSecondBytes.begin()) % kSecondBytes.size();
}

bool can_follow_byte(uint8_t before, std::string_view text) {
  for (const char next : text) {
    const auto byte = static_cast<uint8_t>(next);
    const SecondByte& rule = kSecondBytes[before < 0xE0 ? 0 : second_byte_rule(before)];
    if (byte == 0xC0 || byte == 0xC1 || byte > 0xF4 || byte < rule.least || byte > rule.most) return false;
    before = byte;
  }
  return true;
}

}  // namespace

Utf8Guard::Utf8Guard(Tokenizer tokenizer) : tokenizer_(std::move(tokenizer)) {
  for (Token token = 0; token < tokenizer_.size(); ++token) {
    for (size_t rule = 0; rule < kSecondBytes.size(); ++rule) {
      if (!can_follow_byte(kSecondBytes[rule].lead, tokenizer_.token_bytes(token))) ruled_out_[rule].push_back(token);
    }
  }
}

std::span<const Token> Utf8Guard::ruled_out_after(std::optional<Token> last) const {
  const std::string_view text = last ? tokenizer_.token_bytes(*last) : "";
  return ruled_out_[text.empty() ? 0 : second_byte_rule(static_cast<uint8_t>(text.back()))];
}

}  // namespace bitsmith
