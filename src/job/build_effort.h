#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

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

}  // namespace bitsmith
