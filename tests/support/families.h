#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "support/files.h"

namespace bitsmith::testing {

// The names of the configs in tests/data/configs. A family that has one there is in every suite that takes these.
inline std::vector<std::string> all_families() {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(test_data("configs"))) names.push_back(entry.path().stem().string());
  std::ranges::sort(names);
  return names;
}

}  // namespace bitsmith::testing
