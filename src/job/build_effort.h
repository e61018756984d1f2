#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace bitsmith {

// What --effort stands for. A flag that gives one of these numbers has the last word.
struct BuildEffort {
  std::string_view name;
  double calibration_share;  // of default_calibration_tokens()
  int64_t probe_tokens;
  std::optional<int> max_probes;
  int64_t scored_tokens;  // the most for a card
};

inline constexpr std::array kBuildEfforts = {
    BuildEffort{"quick", 0.125, 512, 16, 2048},
    BuildEffort{"standard", 1, 1024, {}, 8192},
    BuildEffort{"best", 4, 8192, {}, 8192},
};

inline std::vector<std::string> build_effort_names() {
  std::vector<std::string> names;
  names.reserve(kBuildEfforts.size());
  for (const BuildEffort& effort : kBuildEfforts) names.emplace_back(effort.name);
  return names;
}

}  // namespace bitsmith
