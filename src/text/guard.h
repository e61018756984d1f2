#pragma once

#include <string>
#include <string_view>

namespace bitsmith {

// A noncharacter that MarkerGuard puts inside a marker, so that it is no longer one. Twice, it stands for itself.
inline constexpr char32_t kGuardCharacter = 0xFDD0;
inline constexpr std::string_view kGuard = "\xEF\xB7\x90";

inline std::string remove_guards(std::string_view text) {
  std::string plain;
  for (size_t at = 0; (at = text.find(kGuard)) != std::string_view::npos;) {
    const size_t kept = text.substr(at + kGuard.size()).starts_with(kGuard) ? kGuard.size() : 0;
    plain += text.substr(0, at + kept);
    text.remove_prefix(at + kept + kGuard.size());
  }
  return plain += text;
}

}  // namespace bitsmith
