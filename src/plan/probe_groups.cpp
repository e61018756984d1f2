#include "plan/probe_groups.h"

#include <algorithm>
#include <map>
#include <utility>

namespace bitsmith {

namespace {

constexpr int kDefaultBands = 5;

// Whether it must have the format of the trial before it, so that only their sum matters.
bool follows_another(std::span<const TensorChoice> trials, const TensorChoice& trial) {
  if (&trial == trials.data() || trial.tensor.same_format_as == kNoSlot) return false;
  const TensorInfo& before = (&trial - 1)->tensor;
  return before.layer == trial.tensor.layer && before.slot == trial.tensor.same_format_as;
}

int band_of(int place, int count, int bands) {
  if (bands >= count) return place;
  if (bands < 4) return place * bands / count;
  if (place == 0) return 0;
  return place == count - 1 ? bands - 1 : 1 + (place - 1) * (bands - 2) / (count - 2);
}

}  // namespace

std::vector<int> assign_probes(std::span<const TensorChoice> trials, std::optional<int> max_probes) {
  std::map<std::string_view, int> counts, seen;
  int most = 0;
  for (const TensorChoice& trial : trials) {
    if (!follows_another(trials, trial)) most = std::max(most, ++counts[trial.tensor.role]);
  }
  const auto probes_with = [&](int bands) {
    int probes = 0;
    for (const auto& [role, count] : counts) probes += std::min(count, bands);
    return probes;
  };
  int bands = 1;
  while (bands < most && (max_probes ? probes_with(bands + 1) <= *max_probes : bands < kDefaultBands)) ++bands;

  std::map<std::pair<std::string_view, int>, int> numbers;
  std::vector<int> probes;
  for (const TensorChoice& trial : trials) {
    if (follows_another(trials, trial)) {
      probes.push_back(probes.back());
      continue;
    }
    const std::string_view role = trial.tensor.role;
    const std::pair key{role, band_of(seen[role]++, counts[role], bands)};
    probes.push_back(numbers.try_emplace(key, static_cast<int>(numbers.size())).first->second);
  }
  return probes;
}

}  // namespace bitsmith
