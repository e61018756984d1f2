#include "text/effort.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "text/reply_parser.h"

namespace bitsmith {

std::optional<Effort> parse_effort(std::string_view name) {
  const auto found = std::ranges::find(kEffortNames, name);
  if (found == std::end(kEffortNames)) return std::nullopt;
  return static_cast<Effort>(found - std::begin(kEffortNames));
}

std::optional<Effort> nearest_effort(std::string_view template_source, Effort wanted) {
  const auto mentions = [&](std::string_view text) { return template_source.find(text) != std::string_view::npos; };
  if (std::ranges::none_of(kEffortVariables, mentions)) return std::nullopt;
  // The templates of gpt-oss and Muse Glimmer print any word, but these three are known to mean something.
  if (detect_reply_format(template_source, "").tool_syntax.channels != nullptr) {
    return std::clamp(wanted, Effort::kLow, Effort::kHigh);
  }
  std::vector<Effort> known;  // the highest first, to win a tie
  for (int level = static_cast<int>(Effort::kMax); level >= 0; --level) {
    const std::string_view name = kEffortNames[level];
    if (mentions(fmt::format("'{}'", name)) || mentions(fmt::format("\"{}\"", name))) {
      known.push_back(static_cast<Effort>(level));
    }
  }
  if (known.size() < 2) return wanted;  // one is only a default
  if (wanted != Effort::kNone) std::erase(known, Effort::kNone);
  return *std::ranges::min_element(
      known, {}, [&](Effort effort) { return std::abs(static_cast<int>(effort) - static_cast<int>(wanted)); });
}

std::optional<int64_t> effort_limit(std::string_view template_source, Effort wanted) {
  if (wanted == Effort::kNone) return 0;
  if (wanted >= Effort::kHigh || nearest_effort(template_source, wanted) == wanted) return std::nullopt;
  return wanted == Effort::kMinimal ? 128 : wanted == Effort::kLow ? 1024 : 4096;
}

}  // namespace bitsmith
