#pragma once

#include <map>
#include <string>

#include "model/model_files.h"
#include "plan/measurements.h"

namespace bitsmith {

// What each measured tensor should cost in use, at the probe's width, by name. Measurements are noisy and leave out
// swapped experts, and a plan would chase the first and neglect the second.
std::map<std::string, double> expected_kl(const ModelFiles& source, const Measurements& measurements);

}  // namespace bitsmith
