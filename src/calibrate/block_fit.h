#pragma once

#include "calibrate/kept_inputs.h"
#include "calibrate/layer_work.h"
#include "calibrate/token_sample.h"

// Fits one block, by running its own forward pass on the student's rows and observing it. The teacher has passed the
// branch and the student has not.
namespace bitsmith {

// Takes a matrix's inputs in the order of the text, as Hessian::add does.
using InputSink = FunctionRef<void(ConstRows x, std::span<const float> weights)>;

struct BlockJob {
  const Branch& branch;
  const TokenSample& sample;  // for a block that mixes tokens, every row that the teacher has
  // For an expert: which matrices of the stacks it has, and the Hessian of all tokens. An expert is one of several,
  // so it is not aimed at the teacher's residual.
  int64_t index = 0;
  const Hessian* layer_hessian = nullptr;
  KeptInputs* kept = nullptr;        // takes the output projection's inputs, if they are computed
  const RowStore* rows = nullptr;    // what the branch reads, if that is not the student's residual
  Hessian* input_hessian = nullptr;  // of the input projections, if it is known. It is used up
};

// Quantizes the input projections, then the output projection on what they now give it. Threads may work on different
// experts.
void fit_block(LayerWork& work, const BlockJob& job);

// The output projection's inputs, with the input projections as the student has them now.
void observe_output_inputs(LayerWork& work, const BlockJob& job, InputSink sink);
// What an inlet gives on the student's residual, or on `rows` if those are given.
struct InletRows {
  InletRows(const LayerWork& layer_work, const Inlet& branch_inlet, const RowStore* rows = nullptr)
      : work(layer_work), inlet(branch_inlet), store(rows != nullptr ? *rows : work.streams.student.hidden()) {}

  int64_t width() const { return store.cols() / inlet.streams(); }
  void observe(const TokenSample& sample, InputSink sink) const;
  Hessian hessian(const TokenSample& sample) const;

  const LayerWork& work;
  const Inlet& inlet;
  const RowStore& store;
};

}  // namespace bitsmith
