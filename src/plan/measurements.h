#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "calibrate/probe.h"

namespace bitsmith {

struct TensorSensitivity {
  std::string name;
  double kl = 0;                  // what quantizing this tensor alone costs at the probe's width
  std::vector<SpecError> errors;  // over that of the probe's form
};

// All that planning needs to know of a model, for any size.
struct Measurements {
  int probe_bits = 0, probes = 0;
  int64_t scored_tokens = 0;
  std::vector<TensorSensitivity> tensors;
};

Json measurements_json(const Measurements& measurements);
Measurements parse_measurements(const Json& json);

}  // namespace bitsmith
