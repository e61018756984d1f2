#include "plan/calibration_gains.h"

#include <algorithm>

#include "plan/probes.h"

namespace bitsmith {

void CalibrationGains::measure(CalibrationProbe& probe, const Weights& weights, std::span<const TensorChoice> trials) {
  LayerSettings settings{std::vector<TensorTarget>(weights.layer().tensors.size()), trials.front().type};
  for (const size_t t : trials_in(trials, weights)) settings.targets[trials[t].tensor.slot].spec = trials[t].spec;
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
