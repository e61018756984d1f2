#pragma once

#include <span>

#include "plan/plan.h"

namespace bitsmith {

struct SavedSensitivity {
  Measurements measurements;
  bool cached = false;
};

// The text that a plan reads if it is given none.
CalibrationRequest plan_text_request(const PlanSettings& settings);

// Gets the text, then the measurements: from the cache if the source, the text and the settings are those of an
// earlier run. The arguments are those of make_plan and measure_sensitivity.
SavedSensitivity find_or_measure(const ModelFiles& source, std::span<const TensorChoice> trials,
                                 const PlanSettings& settings, std::span<const Sequence> text, Backend& backend);

}  // namespace bitsmith
