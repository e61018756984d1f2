#include "text/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <string>

#include "base/error.h"
#include "base/utf8.h"

namespace bitsmith {

namespace {

std::string pcre2_reason(int code) {
  std::array<char, 200> text{};
  pcre2_get_error_message(code, reinterpret_cast<PCRE2_UCHAR*>(text.data()), text.size());
  return text.data();
}

// The patterns are written for Oniguruma, whose \s leaves out U+180E and whose classes can nest and intersect.
std::string from_oniguruma(std::string_view source) {
  const std::string spaces = R"(\t-\r\x{85}\p{Z})";
  std::string translated;
  bool in_class = false;
  for (size_t i = 0; i < source.size(); ++i) {
    const std::string_view pair = source.substr(i, 2);
    if (pair == "\\s") {
      translated += in_class ? spaces : "[" + spaces + "]";
    } else if (pair == "\\S" && !in_class) {
      translated += "[^" + spaces + "]";
    } else if (in_class && (pair == "&&" || source[i] == '[')) {
      fail(ErrorKind::kInput, "a pattern with nested or intersected classes is not supported");
    } else if (source[i] == '\\') {
      translated += pair;
    } else {
      translated += source[i];
      in_class = source[i] == '[' || (in_class && source[i] != ']');
    }
    if (source[i] == '\\') ++i;
  }
  return translated;
}

}  // namespace

Pattern Pattern::regex(std::string_view source) {
  return {from_oniguruma(source), PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C};
}

Pattern Pattern::literal(std::string_view text) { return {text, PCRE2_LITERAL}; }

Pattern::Pattern(std::string_view source, unsigned options) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(), options | PCRE2_UTF, &error,
                            &offset, nullptr),
              pcre2_code_free);
  if (!code_) fail(ErrorKind::kInput, "a pattern is not supported: {}", pcre2_reason(error));
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);  // where the system forbids it, the interpreter runs
}

void Pattern::each_part(std::string_view text, FunctionRef<void(std::string_view, bool)> visit) const {
  if (text.empty()) return;
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(pcre2_match_data_create(1, nullptr),
                                                                             pcre2_match_data_free);
  const std::unique_ptr<pcre2_match_context, void (*)(pcre2_match_context*)> limits(pcre2_match_context_create(nullptr),
                                                                                    pcre2_match_context_free);
  if (!match || !limits) throw std::bad_alloc();
  // Real patterns go back over a run of spaces a few times at most.
  pcre2_set_match_limit(limits.get(), static_cast<uint32_t>(std::min<size_t>(10'000 + 64 * text.size(), UINT32_MAX)));
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());

  size_t done = 0;
  for (size_t from = 0; from <= text.size();) {
    const int status = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                                   PCRE2_NO_UTF_CHECK, match.get(), limits.get());
    if (status == PCRE2_ERROR_NOMATCH) break;
    if (status < 0) fail(ErrorKind::kInput, "the tokenizer's pattern failed on this text: {}", pcre2_reason(status));
    const size_t start = std::max(bounds[0], from), end = std::max(bounds[1], start);
    if (start > done) visit(text.substr(done, start - done), false);
    // An empty match that touches the match before it does not count.
    if (end > done || from == 0) visit(text.substr(start, end - start), true);
    done = from = end;
    if (end == text.size()) break;
    if (start == end) next_character(text, from);
  }
  if (done < text.size()) visit(text.substr(done), false);
}

}  // namespace bitsmith
