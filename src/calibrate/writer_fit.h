#pragma once

#include "calibrate/layer_work.h"
#include "calibrate/token_sample.h"
#include "quant/output_drift.h"

namespace bitsmith {

// Fits a block's writer, by running the block's own forward pass and observing it. The teacher has passed the branch
// and the student has not.
class WriterFit : private Observer {
 public:
  // `index` picks the matrix of a stack. `whole_branch` says that the block is all that its branch adds, unlike an
  // expert. If it also joins the residual linearly, the writer is aimed at the teacher's residual.
  WriterFit(LayerWork& work, const Branch& branch, int64_t index, bool whole_branch);

  bool needs_statistics() const { return work_.target(slot_).calibrated(); }
  // `residual` is a copy of the student's rows of the batch, and may go on past them.
  void add(Tensors tensors, Rows residual, const TokenBatch& batch, Pass pass);
  void quantize();

 private:
  bool on_writer_input(ConstRows x) override;

  LayerWork& work_;
  const Branch& branch_;
  Slot slot_;
  int64_t index_;
  const MatrixView& source_;
  bool corrects_drift_;
  Hessian hessian_;
  OutputDrift drift_;
  RowBuffer inputs_, teacher_;
};

}  // namespace bitsmith
