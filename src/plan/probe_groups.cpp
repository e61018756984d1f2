#include "plan/probe_groups.h"

#include <algorithm>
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

std::vector<int> assign_probes(std::span<const TensorChoice> trials, int max_probes) {
  std::map<std::string_view, int> counts, seen;
  int most = 0;
  for (const TensorChoice& trial : trials) most = std::max(most, ++counts[trial.tensor.role]);
  const auto probes_with = [&](int bands) {
    int probes = 0;
    for (const auto& [role, count] : counts) probes += std::min(count, bands);
    return probes;
  };
  int bands = 1;
  while (bands < most && probes_with(bands + 1) <= max_probes) ++bands;

  std::map<std::pair<std::string_view, int>, int> numbers;
  std::vector<int> probes;
  for (const TensorChoice& trial : trials) {
    const std::string_view role = trial.tensor.role;
    const std::pair key{role, band_of(seen[role]++, counts[role], bands)};
    probes.push_back(numbers.try_emplace(key, static_cast<int>(numbers.size())).first->second);
  }
  return probes;
}

}  // namespace bitsmith
