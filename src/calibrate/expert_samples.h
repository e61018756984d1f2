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
  // One routed expert. Where its input takes more than a norm, that is computed once, into `inputs`.
  Branch branch;
  std::optional<RowStore> inputs = {};

  const RowStore* rows() const { return inputs ? &*inputs : nullptr; }
};

// The floats that ExpertSamples::inputs holds for each token, or 0.
int64_t stored_expert_inputs(const Layer& layer, const Branch& branch);

// Routes the student's rows. A token's weight is multiplied by the square of the gate on each expert's output.
// The shared expert gets only `teacher_rows`.
ExpertSamples sample_experts(const LayerWork& work, const Branch& branch, const TokenSample& teacher_rows);

// A few experts that stand for all, from the rarely to the often chosen.
std::vector<int64_t> pilot_experts(const ExpertSamples& samples);

}  // namespace bitsmith
