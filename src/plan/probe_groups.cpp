#include "plan/probe_groups.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

namespace bitsmith {

namespace {

int band_of(int place, int count, int bands) {
  if (bands >= count) return place;
  if (bands < 4) return place * bands / count;
  if (place == 0) return 0;
  return place == count - 1 ? bands - 1 : 1 + (place - 1) * (bands - 2) / (count - 2);
}

}  // namespace

std::vector<int> assign_probes(std::span<const TensorInfo> tensors, int max_probes) {
  std::array<int, kRoleCount> counts{};
  for (const TensorInfo& tensor : tensors) ++counts[static_cast<size_t>(tensor.role)];
  const auto probes_with = [&](int bands) {
    int probes = 0;
    for (const int count : counts) probes += std::min(count, bands);
    return probes;
  };
  int bands = 1;
  while (bands < std::ranges::max(counts) && probes_with(bands + 1) <= max_probes) ++bands;

  std::array<int, kRoleCount> seen{};
  std::map<std::pair<size_t, int>, int> numbers;
  std::vector<int> probes;
  for (const TensorInfo& tensor : tensors) {
    const auto role = static_cast<size_t>(tensor.role);
    const std::pair key{role, band_of(seen[role]++, counts[role], bands)};
    probes.push_back(numbers.try_emplace(key, static_cast<int>(numbers.size())).first->second);
  }
  return probes;
}

}  // namespace bitsmith
