#pragma once

#include <optional>

#include "calibrate/layer_work.h"
#include "calibrate/token_sample.h"

// Fits one block, by running its own forward pass on the student's rows and observing it. The teacher has passed the
// branch and the student has not.
namespace bitsmith {

// For Hessian::estimate. One that is absent is found by cross-validation, and filled in.
struct Shrinkages {
  std::optional<double> input, output;
};

struct BlockJob {
  const Branch& branch;
  const TokenSample& sample;  // for a block that mixes tokens, every row that the teacher has
  // For an expert: which matrices of the stacks it has, and the Hessian of all tokens. An expert is one of several,
  // so it is not aimed at the teacher's residual.
  int64_t index = 0;
  const SplitHessian* layer_hessian = nullptr;
};

// Quantizes the input projections, then the output projection on what they now give it. Threads may work on different
// experts.
void fit_block(LayerWork& work, const BlockJob& job, Shrinkages& shrinkages);

// The Hessian of the output projection's input, with the input projections as the student has them now.
SplitHessian output_projection_hessian(LayerWork& work, const BlockJob& job);
// The Hessian of a norm's output on the student's rows.
SplitHessian normed_hessian(const LayerWork& work, const Norm& norm, const TokenSample& sample, bool cross_validate);

}  // namespace bitsmith
