#pragma once

#include <optional>
#include <span>
#include <vector>

#include "recipe/blueprint.h"

namespace bitsmith {

// The probe that measures each tensor, numbered from 0. Each tensor has its own if `max_probes` allows; otherwise
// tensors of one role share one for each band of layers. The first and the last layer behave unlike the rest, so they
// are the first to get a band of their own. Every role gets at least one probe, whatever the limit, and five if there
// is none. Tensors that share a format share their probe.
std::vector<int> assign_probes(std::span<const TensorChoice> trials, std::optional<int> max_probes);

}  // namespace bitsmith
