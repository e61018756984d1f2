#include "eval/text_overlap.h"

#include <string_view>
#include <unordered_map>

namespace bitsmith {

double share_also_in(const Passages& passages, int64_t count, std::span<const Sequence> seen) {
  if (count == 0) return 0;
  // Shorter runs are common phrases. A window's first token may be a begin token, which the text does not have there.
  constexpr size_t kRun = 32;
  const std::span<const Sequence> windows = passages.inputs().first(count);
  const size_t run = std::min(kRun, windows.front().size() - 1);
  const auto run_at = [&](const Sequence& tokens, size_t first) {
    return std::string_view(reinterpret_cast<const char*>(&tokens[first]), run * sizeof(Token));
  };
  std::unordered_map<std::string_view, bool> is_seen;
  for (const Sequence& window : windows) {
    for (size_t first = 1; first + run <= window.size(); ++first) is_seen[run_at(window, first)] = false;
  }
  for (const Sequence& tokens : seen) {
    for (size_t first = 0; first + run <= tokens.size(); ++first) {
      if (const auto found = is_seen.find(run_at(tokens, first)); found != is_seen.end()) found->second = true;
    }
  }
  size_t shared = 0;
  for (const Sequence& window : windows) {
    for (size_t first = 1, end = 1; first + run <= window.size(); ++first) {
      if (!is_seen[run_at(window, first)]) continue;
      shared += first + run - std::max(first, end);
      end = first + run;
    }
  }
  return static_cast<double>(shared) / static_cast<double>(windows.size() * (windows.front().size() - 1));
}

}  // namespace bitsmith
