#include "text/tokenizer/normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/utf8.h"
#include "text/tokenizer.h"

namespace bitsmith {

namespace {

int combining_class(utf8proc_int32_t character) { return utf8proc_get_property(character)->combining_class; }

// utf8proc's one-call form orders marks by bubble sort, which is quadratic in a long run of them.
void order_marks(std::vector<utf8proc_int32_t>& characters) {
  const auto is_starter = [](utf8proc_int32_t character) { return combining_class(character) == 0; };
  for (auto first = characters.begin(); first != characters.end();) {
    const auto last = std::find_if(first + 1, characters.end(), is_starter);
    if (last - first > 1) {
      std::stable_sort(first, last, [](auto a, auto b) { return combining_class(a) < combining_class(b); });
    }
    first = last;
  }
}

void append_in_form(UnicodeForm form, std::string_view text, std::string& result) {
  const auto options =
      static_cast<utf8proc_option_t>(UTF8PROC_STABLE | (form.compose ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                                     (form.compatibility ? UTF8PROC_COMPAT : 0));
  std::vector<utf8proc_int32_t> characters;
  std::array<utf8proc_int32_t, 32> parts{};  // the longest decomposition has 18
  for (size_t offset = 0; offset < text.size();) {
    const auto character = static_cast<utf8proc_int32_t>(next_character(text, offset));
    const auto count = utf8proc_decompose_char(character, parts.data(), parts.size(), options, nullptr);
    characters.insert(characters.end(), parts.begin(), parts.begin() + count);
  }
  order_marks(characters);
  characters.resize(utf8proc_normalize_utf32(characters.data(), std::ssize(characters), options));
  for (const utf8proc_int32_t character : characters) append_utf8(result, character);
}

// No form changes ASCII or joins it to what comes before, so only the other runs need work.
std::string to_form(UnicodeForm form, std::string_view text) {
  const auto is_ascii = [](char c) { return static_cast<unsigned char>(c) < 0x80; };
  std::string result;
  while (true) {
    const size_t ascii = std::find_if_not(text.begin(), text.end(), is_ascii) - text.begin();
    if (ascii == text.size()) return result.append(text);
    const size_t start = ascii == 0 ? 0 : ascii - 1;
    const size_t end = std::find_if(text.begin() + ascii, text.end(), is_ascii) - text.begin();
    append_in_form(form, text.substr(start, end - start), result.append(text.substr(0, start)));
    text.remove_prefix(end);
  }
}

}  // namespace

std::string normalize(const Normalizer& normalizer, std::string_view text) {
  const size_t limit = std::min<size_t>(1024 + 32 * text.size(), 2 * kMaxEncodeBytes);
  const auto check_growth = [&](const std::string& grown) {
    if (grown.size() > limit) fail(ErrorKind::kInput, "the tokenizer's normalizer grows a text past {} bytes", limit);
  };
  std::string result(text);
  for (const auto& step : normalizer) {
    if (const auto* form = std::get_if<UnicodeForm>(&step)) {
      result = to_form(*form, result);
    } else if (const auto* prepend = std::get_if<PrependText>(&step)) {
      if (!result.empty()) result.insert(0, prepend->text);
    } else if (const auto* replace = std::get_if<ReplaceMatches>(&step)) {
      std::string replaced;
      replace->pattern.each_part(result, [&](std::string_view part, bool matched) {
        check_growth(replaced.append(matched ? std::string_view(replace->text) : part));
      });
      result = std::move(replaced);
    }
    check_growth(result);
  }
  return result;
}

}  // namespace bitsmith
