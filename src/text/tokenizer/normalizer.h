#pragma once

#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "text/tokenizer/pattern.h"

namespace bitsmith {

// NFC, NFD, NFKC or NFKD.
struct UnicodeForm {
  bool compose, compatibility;
};

struct PrependText {
  std::string text;
};

struct ReplaceMatches {
  Pattern pattern;
  std::string text;
};

using Normalizer = std::vector<std::variant<UnicodeForm, PrependText, ReplaceMatches>>;

std::string normalize(const Normalizer& normalizer, std::string_view text);

}  // namespace bitsmith
