#pragma once

#include "blocks/mixture.h"
#include "calibrate/layer_work.h"
#include "calibrate/token_sample.h"

namespace bitsmith {

struct ExpertSamples {
  // The tokens routed to each expert. One that has few also gets those that came nearest to choosing it,
  // and one that has none gets none.
  std::vector<TokenSample> routed;
  std::vector<int64_t> chosen;  // how many tokens each expert really had
  TokenSample shared;
};

// Routes the student's rows. A token's weight is multiplied by the square of the gate on each expert's output.
// The shared expert gets only `teacher_rows`.
ExpertSamples sample_experts(const LayerWork& work, const Norm& norm, const MixtureOfExperts& mixture,
                             const TokenSample& teacher_rows);

// A few experts that stand for all, from the rarely to the often chosen.
std::vector<int64_t> pilot_experts(const ExpertSamples& samples);

}  // namespace bitsmith
