#pragma once

#include <algorithm>
#include <vector>

namespace bitsmith {

// Of an even number, the higher of the middle two. There must be at least one, and no NaN.
inline float median(std::vector<float> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace bitsmith
