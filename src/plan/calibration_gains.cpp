#include "plan/calibration_gains.h"

#include <algorithm>
#include <map>

#include "plan/probes.h"

namespace bitsmith {

CalibrationGains::CalibrationGains(std::span<const TensorChoice> trials, std::span<const int> probe_of)
    : stand_ins(trials.size()), gains(trials.size(), 1.0), ratios(trials.size()) {
  constexpr size_t kNeighbours = 4;
  std::map<std::tuple<int, std::string_view, int64_t, int>, std::vector<size_t>> alike;
  for (size_t t = 0; t < trials.size(); ++t) {
    alike[{probe_of[t], trials[t].tensor.role, trials[t].tensor.cols, trials[t].spec.value().bits}].push_back(t);
  }
  for (const auto& [key, members] : alike) {
    for (size_t i = 0; i < members.size(); ++i) {
      const size_t first = i / kNeighbours * kNeighbours;
      stand_ins[members[i]] = members[first + std::min(kNeighbours, members.size() - first) / 2];
    }
  }
}

void CalibrationGains::measure(CalibrationProbe& probe, const Weights& weights, std::span<const TensorChoice> trials) {
  LayerSettings settings{std::vector<TensorTarget>(weights.layer().tensors.size()), trials.front().type};
  settings.kept_inputs = probe.sweep().options();
  for (const size_t t : trials_in(trials, weights)) {
    if (stand_ins[t] == t) settings.targets[trials[t].tensor.slot].spec = trials[t].spec;
  }
  const auto by_slot = probe.next(weights, settings);
  for (const size_t t : trials_in(trials, weights)) {
    const std::vector<SpecError>& errors = by_slot[trials[t].tensor.slot];
    if (errors.empty()) continue;
    const double probed = std::ranges::find(errors, trials[t].spec.value(), &SpecError::spec)->ratio;
    gains[t] = std::min(probed, 1.0);
    for (const SpecError& error : errors) ratios[t].push_back(error.ratio / probed);
  }
}

}  // namespace bitsmith
