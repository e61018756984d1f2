#pragma once

#include "eval/head_scores.h"
#include "plan/probes.h"

namespace bitsmith {

// The mean KL with each token's capped at the 95th percentile. On a real model a few tokens can have a hundred times
// the median's, and would decide a short probe alone.
double winsorized_kl(std::span<const TokenScore> scores);

// The KL of each probe that has passed the last layer. It uses them up. Products in bf16 add one KL to every
// probe. If `exact_teacher` is given, it is the reference, and the KL of the probes' own teacher is taken off each.
std::vector<double> score_probes(Probes& probes, const std::optional<LayerSweep>& exact_teacher, const Weights& outer,
                                 const Passages& passages, const SweepOptions& options);

}  // namespace bitsmith
