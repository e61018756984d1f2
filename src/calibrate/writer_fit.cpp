#include "calibrate/writer_fit.h"

namespace bitsmith {

WriterFit::WriterFit(LayerWork& work, const Branch& branch, int64_t index, bool whole_branch)
    : work_(work),
      branch_(branch),
      slot_(branch.block->writer()),
      index_(index),
      source_(work.source.stack(slot_)[index]),
      corrects_drift_(needs_statistics() && whole_branch && branch.joins_linearly() && !work.settings.independent),
      hessian_(needs_statistics() ? source_.cols : 0),
      drift_(corrects_drift_ ? source_.cols : 0, source_.rows) {}

bool WriterFit::on_writer_input(ConstRows x) {
  copy_rows(x, inputs_.resize(x.rows, x.cols));
  return corrects_drift_;
}

void WriterFit::add(Tensors tensors, Rows residual, const TokenBatch& batch, Pass pass) {
  tensors.replace(slot_, {source_});
  pass.observer = this;
  branch_.forward(tensors, residual, pass);
  const Rows x = inputs_.view().slice_rows(0, std::ssize(batch.rows));
  weigh_rows(x, batch.weights);
  hessian_.add(x, batch.weights, work_.backend);
  if (!corrects_drift_) return;

  // What the unrounded writer's output lacks, for the student's residual to equal the teacher's.
  const Rows errors = gather_rows(work_.streams.teacher.hidden(), batch.rows, teacher_);
  subtract_rows(errors, residual, errors);
  if (branch_.scale != 1) work_.backend.scale(errors, 1 / branch_.scale);
  weigh_rows(errors, batch.weights);
  drift_.add(x, errors, batch.first_half, work_.backend);
}

void WriterFit::quantize() {
  DampedHessian hessian = needs_statistics() ? DampedHessian(hessian_) : DampedHessian();
  RowBuffer wanted = work_.load(source_);
  if (corrects_drift_ && hessian.informative()) {
    drift_.correct(wanted, hessian.factor(work_.target(slot_).spec->group, work_.backend), work_.backend);
  }
  work_.quantize(slot_, index_, hessian, {}, wanted);
}

}  // namespace bitsmith
