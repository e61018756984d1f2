#pragma once

#include "plan/measurements.h"
#include "plan/probe_text.h"
#include "recipe/blueprint.h"
#include "store/step_folder.h"

namespace bitsmith {

struct ProbeOptions {
  std::optional<int> max_probes;          // as for assign_probes
  int64_t max_memory = int64_t{1} << 40;  // rows go to disk as it requires
  StepFolder saved{};                     // for spilled rows and the state to resume from
};

// Measures the KL that each tensor costs when it alone is quantized. `trials` says how, in the order of the tensor
// table.
Measurements measure_sensitivity(const ModelFiles& source, std::span<const TensorChoice> trials, const ProbeText& text,
                                 const ProbeOptions& options, Backend& backend);

}  // namespace bitsmith
