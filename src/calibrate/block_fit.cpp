#include "calibrate/block_fit.h"

#include <algorithm>

#include "calibrate/attention_heads.h"
#include "calibrate/inner_fit.h"
#include "quant/output_drift.h"

namespace bitsmith {

namespace {

class OutputProjectionFit : private Observer {
 public:
  OutputProjectionFit(LayerWork& work, const BlockJob& job, bool cross_validate, bool corrects_drift)
      : work_(work),
        job_(job),
        slot_(job.branch.block->output_projection()),
        source_(work.source.stack(slot_)[job.index]),
        corrects_drift_(corrects_drift),
        hessian_(source_.cols, cross_validate ? job.sample.size() : 0),
        drift_(corrects_drift_ ? source_.cols : 0, source_.rows) {}

  // `tensors` has the input projections as the student will have them.
  void observe(Tensors& tensors) {
    tensors.replace(slot_, {source_});
    const TokenSample& sample = job_.sample;
    if (job_.branch.block->mixes_tokens() || job_.branch.block->reads_carried()) {
      work_.streams.student.try_chunks(sample.size(), [&](int64_t first, Rows residual, const Pass& pass) {
        add(tensors, residual, sample.batch(first, std::min(residual.rows, sample.size() - first)), pass);
      });
      return;
    }
    Workspace scratch;
    RowBuffer residual;
    for_each_batch(sample, [&](const TokenBatch& batch) {
      add(tensors, gather_rows(work_.streams.student.hidden(), batch.rows, residual, work_.backend.pool()), batch,
          {work_.backend, scratch, {}, {work_.streams.student.activations()}});
    });
  }

  void quantize(std::optional<double>& shrinkage) {
    DampedHessian hessian(hessian_, shrinkage, nullptr, work_.backend);
    RowBuffer wanted;
    if (corrects_drift_ && hessian.informative()) {
      work_.backend.decode(source_, 0, wanted.resize(source_.rows, source_.cols));
      drift_.correct(wanted, hessian.factor(work_.target(slot_).spec->group, work_.backend), work_.backend);
    }
    work_.quantize(slot_, job_.index, hessian, wanted);
  }

  SplitHessian take_hessian() { return std::move(hessian_); }

 private:
  bool on_output_projection(ConstRows x) override {
    work_.backend.copy(x, inputs_.resize(x.rows, x.cols));
    return corrects_drift_;
  }

  // `residual` is a copy of the student's rows of the batch, and may go on past them.
  void add(const Tensors& tensors, Rows residual, const TokenBatch& batch, Pass pass) {
    pass.observer = this;
    pass.expert = job_.index;
    job_.branch.forward(tensors, residual, pass);
    const Rows x = inputs_.view().slice_rows(0, std::ssize(batch.rows));
    weigh_rows(x, batch.weights, work_.backend);
    hessian_.add(x, batch.weights, work_.backend);
    if (!corrects_drift_) return;

    // What the unrounded output projection's output lacks, for the student's residual to equal the teacher's.
    const Rows errors = gather_rows(work_.streams.teacher.hidden(), batch.rows, teacher_, work_.backend.pool());
    subtract_rows(errors, residual, errors, work_.backend.pool());
    if (job_.branch.scale != 1) work_.backend.scale(errors, 1 / job_.branch.scale);
    weigh_rows(errors, batch.weights, work_.backend);
    drift_.add(x, errors, batch.first_half, work_.backend);
  }

  LayerWork& work_;
  const BlockJob& job_;
  Slot slot_;
  const MatrixView& source_;
  bool corrects_drift_;
  SplitHessian hessian_;
  OutputDrift drift_;
  RowBuffer inputs_, teacher_;
};

void fit_input_projections(LayerWork& work, const BlockJob& job, std::optional<double>& shrinkage, Tensors& tensors) {
  const std::vector<Slot>& inputs = job.branch.block->input_projections();
  const auto heads = attention_heads(work, job.branch, job.sample);
  DampedHessian hessian;
  if (work.calibrates_any(inputs)) {
    hessian = {normed_hessian(work, job.branch.norm, job.sample, !shrinkage), shrinkage, job.layer_hessian,
               work.backend};
  }
  for (const Slot slot : inputs) tensors.replace(slot, {work.quantize(slot, job.index, hessian, {}, heads[slot])});
}

}  // namespace

void fit_block(LayerWork& work, const BlockJob& job, Shrinkages& shrinkages) {
  Tensors tensors = work.student;
  fit_input_projections(work, job, shrinkages.input, tensors);
  fit_inner_matrices(work, job.branch, job.sample, tensors);
  const Slot slot = job.branch.block->output_projection();
  if (!work.target(slot).calibrated()) {
    DampedHessian none;
    work.quantize(slot, job.index, none);
    return;
  }
  OutputProjectionFit fit(work, job, !shrinkages.output, job.layer_hessian == nullptr && job.branch.joins_linearly());
  fit.observe(tensors);
  fit.quantize(shrinkages.output);
}

SplitHessian output_projection_hessian(LayerWork& work, const BlockJob& job) {
  Tensors tensors = work.student;
  for (const Slot slot : job.branch.block->input_projections())
    tensors.replace(slot, {work.student.stack(slot)[job.index]});
  OutputProjectionFit fit(work, job, true, false);
  fit.observe(tensors);
  return fit.take_hessian();
}

SplitHessian normed_hessian(const LayerWork& work, const Norm& norm, const TokenSample& sample, bool cross_validate) {
  SplitHessian hessian(work.source.config().hidden, cross_validate ? sample.size() : 0);
  RowBuffer buffer;
  for_each_batch(sample, [&](const TokenBatch& batch) {
    const Rows x = gather_rows(work.streams.student.hidden(), batch.rows, buffer, work.backend.pool());
    norm.forward(work.student, x, x, work.backend);
    weigh_rows(x, batch.weights, work.backend);
    hessian.add(x, batch.weights, work.backend);
  });
  return hessian;
}

}  // namespace bitsmith
