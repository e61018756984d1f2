#include "text/tokenizer/pre_tokenizer.h"

#include <array>
#include <cstdint>

#include "base/utf8.h"

namespace bitsmith {

namespace {

// Printable Latin-1 bytes stand for themselves, and the other 68 take U+0100 and up in order.
struct ByteAlphabet {
  std::array<char32_t, 256> letter_of_byte{};
  std::array<int16_t, 256 + 68> byte_of_letter{};

  constexpr ByteAlphabet() {
    for (int16_t& byte : byte_of_letter) byte = -1;
    char32_t spare = 256;
    for (int16_t byte = 0; byte < 256; ++byte) {
      const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      letter_of_byte[byte] = printable ? static_cast<char32_t>(byte) : spare++;
      byte_of_letter[letter_of_byte[byte]] = byte;
    }
  }
};
constexpr ByteAlphabet kByteAlphabet;

std::string spell_bytes(std::string_view text) {
  std::string spelled;
  for (const char byte : text) append_utf8(spelled, kByteAlphabet.letter_of_byte[static_cast<unsigned char>(byte)]);
  return spelled;
}

std::string mark_spaces(const MarkSpaces& step, std::string_view text, bool at_start_of_text) {
  const bool wants_prefix = step.prefix == MarkSpaces::Prefix::kAlways ||
                            (step.prefix == MarkSpaces::Prefix::kAtStartOfText && at_start_of_text);
  std::string marked = wants_prefix && !text.starts_with(' ') && !text.starts_with(step.mark) ? step.mark : "";
  for (const char& c : text) marked += c == ' ' ? std::string_view(step.mark) : std::string_view(&c, 1);
  return marked;
}

void each_split(const SplitAtMatches& step, std::string_view text, FunctionRef<void(std::string_view)> visit) {
  using enum SplitAtMatches::Behavior;
  std::string_view piece = text.substr(0, 0);
  bool previous_matched = false;
  step.pattern.each_part(text, [&](std::string_view part, bool found) {
    const bool matched = found != step.invert;
    const bool joins = (step.behavior == kMergedWithPrevious && matched && !previous_matched) ||
                       (step.behavior == kMergedWithNext && previous_matched && !matched) ||
                       (step.behavior == kContiguous && matched == previous_matched);
    previous_matched = matched;
    if (joins) {
      piece = {piece.data(), piece.size() + part.size()};
      return;
    }
    visit(piece);
    piece = step.behavior == kRemoved && matched ? part.substr(0, 0) : part;
  });
  visit(piece);
}

}  // namespace

void each_word(std::span<const PreTokenizerStep> steps, std::string_view text, bool at_start_of_text,
               FunctionRef<void(std::string_view)> visit) {
  if (text.empty()) return;
  if (steps.empty()) {
    visit(text);
  } else if (const auto* split = std::get_if<SplitAtMatches>(steps.data())) {
    each_split(*split, text, [&](std::string_view piece) {
      each_word(steps.subspan(1), piece, at_start_of_text && piece.data() == text.data(), visit);
    });
  } else if (const auto* mark = std::get_if<MarkSpaces>(steps.data())) {
    each_word(steps.subspan(1), mark_spaces(*mark, text, at_start_of_text), at_start_of_text, visit);
  } else {
    each_word(steps.subspan(1), spell_bytes(text), at_start_of_text, visit);
  }
}

std::optional<std::string> unspell_bytes(std::string_view spelled) {
  std::string bytes;
  for (size_t offset = 0; offset < spelled.size();) {
    const char32_t letter = next_character(spelled, offset);
    if (letter >= kByteAlphabet.byte_of_letter.size() || kByteAlphabet.byte_of_letter[letter] < 0) return std::nullopt;
    bytes += static_cast<char>(kByteAlphabet.byte_of_letter[letter]);
  }
  return bytes;
}

}  // namespace bitsmith
