#pragma once

#include <map>
#include <string>

#include "model/model_files.h"
#include "plan/measurements.h"
#include "quant/quantizer.h"

namespace bitsmith {

// What each measured tensor should cost in use, at the probe's width, by name. Measurements are noisy and leave out
// swapped experts, and a plan would chase the first and neglect the second.
std::map<std::string, double> expected_kl(const ModelFiles& source, const Measurements& measurements);

// What each tensor should cost in a whole plan, whose squared errors are `error_ratios` times those at the probe's
// width. The KL of swapped experts follows how many tokens swap, and so grows only as the error, not as its square.
std::map<std::string, double> predicted_kl(const ModelFiles& source, const std::map<std::string, double>& expected,
                                           const std::map<std::string, double>& error_ratios);

// The share of that KL which is left once later layers have made up for the errors of earlier ones. A probe quantizes
// one role, so it cannot see this.
double drift_gain(const ModelConfig& config, Method method);

}  // namespace bitsmith
