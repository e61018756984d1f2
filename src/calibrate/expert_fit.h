#pragma once

#include "calibrate/expert_samples.h"

namespace bitsmith {

// Fits each routed expert by itself, on one thread of one rank. `all_tokens` is what their Hessians are shrunk toward.
void fit_routed_experts(LayerWork& work, const ExpertSamples& samples, const Hessian& all_tokens);

}  // namespace bitsmith
