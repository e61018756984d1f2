#pragma once

#include <algorithm>
#include <string>
#include <string_view>

// ASCII letters only, in any locale.
namespace bitsmith {

constexpr char lower_letter(char letter) {
  return letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter + 32) : letter;
}

inline std::string lower_case(std::string_view text) {
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(), lower_letter);
  return lower;
}

}  // namespace bitsmith
