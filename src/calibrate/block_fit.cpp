#include "calibrate/block_fit.h"

#include <algorithm>
#include <optional>

#include "calibrate/attention_heads.h"
#include "calibrate/inner_fit.h"
#include "calibrate/rounded_branch.h"
#include "quant/output_drift.h"

namespace bitsmith {

namespace {

// Runs a branch, and hands on the weighted inputs of its output projection. It also fills `drift`, if that is given.
class OutputProjectionInputs : private Observer {
 public:
  OutputProjectionInputs(LayerWork& work, const BlockJob& job, InputSink sink, OutputDrift* drift)
      : work_(work), job_(job), sink_(sink), drift_(drift) {}

  // `tensors` has the input projections as the student will have them.
  void observe(Tensors& tensors) {
    const Slot slot = job_.branch.block->output_projection();
    // The drift is measured with the very matrix that the teacher ran, so that its rounding cancels.
    const RoundedBranch exact(work_.source, work_.source.layer().tensors[slot].branch,
                              drift_ != nullptr ? work_.streams.teacher.activations() : Activations::kFloat,
                              work_.backend, slot);
    tensors.replace(slot, {exact.weights().stack(slot)[job_.index]});
    const auto held = tensors.hold(work_.backend);
    const TokenSample& sample = job_.sample;
    const auto carry = [&](Parcel& parcel) {
      parcel.buffer(inputs_);
      parcel.buffer(errors_);
    };
    if (job_.branch.block->mixes_tokens() || job_.branch.block->reads_carried()) {
      const auto run_chunk = [&](int64_t first, Rows residual, const Pass& pass) {
        run(tensors, residual, sample.batch(first, std::min(residual.rows, sample.size() - first)), pass);
      };
      return work_.streams.student.relay_chunks(sample.size(), run_chunk, carry,
                                                [&](int64_t first) { add(sample.batch(first, inputs_.rows())); });
    }
    Workspace scratch;
    RowBuffer residual;
    const std::vector<TokenBatch> batches = batches_of(sample);
    const RowStore& rows = job_.rows != nullptr ? *job_.rows : work_.streams.student.hidden();
    const auto run_batch = [&](int64_t i) {
      run(tensors, gather_rows(rows, batches[i].rows, residual, work_.backend.pool()), batches[i],
          {work_.backend, scratch, {}, {work_.streams.student.activations()}});
    };
    work_.backend.team().relay(std::ssize(batches), run_batch, carry, [&](int64_t i) { add(batches[i]); });
  }

 private:
  bool on_output_projection(ConstRows x) override {
    work_.backend.copy(x, inputs_.resize(x.rows, x.cols));
    return drift_ != nullptr;
  }

  // Fills inputs_ and errors_. `residual` is a copy of the student's rows of the batch, and may go on past them.
  void run(const Tensors& tensors, Rows residual, const TokenBatch& batch, Pass pass) {
    pass.observer = this;
    pass.expert = job_.index;
    job_.branch.forward(tensors, residual, pass);
    inputs_.resize(std::ssize(batch.rows), inputs_.cols());
    if (drift_ == nullptr) return;

    // What the unrounded output projection's output lacks, for the student's residual to equal the teacher's.
    const Rows errors = gather_rows(work_.streams.teacher.hidden(), batch.rows, errors_, work_.backend.pool());
    subtract_rows(errors, residual, errors, work_.backend.pool());
    if (job_.branch.scale != 1) work_.backend.scale(errors, 1 / job_.branch.scale);
    weigh_rows(errors, batch.weights, work_.backend);
  }

  void add(const TokenBatch& batch) {
    if (job_.kept != nullptr) job_.kept->add(inputs_);
    weigh_rows(inputs_, batch.weights, work_.backend);
    sink_(inputs_, batch.weights);
    if (drift_ != nullptr) drift_->add(inputs_, errors_, batch.first_half, work_.backend);
  }

  LayerWork& work_;
  const BlockJob& job_;
  InputSink sink_;
  OutputDrift* drift_;
  RowBuffer inputs_, errors_;
};

void fit_input_projections(LayerWork& work, const BlockJob& job, Tensors& tensors) {
  const std::vector<Slot>& inputs = job.branch.block->input_projections();
  const auto heads = attention_heads(work, job.branch, job.sample);
  DampedHessian hessian;
  if (work.calibrates_any(inputs)) {
    const Hessian sum = job.input_hessian != nullptr ? std::move(*job.input_hessian)
                                                     : InletRows(work, job.branch.inlet, job.rows).hessian(job.sample);
    hessian = {sum, job.layer_hessian, work.backend};
  }
  for (const Slot slot : inputs) tensors.replace(slot, {work.quantize(slot, job.index, hessian, {}, heads[slot])});
}

void fit_output_projection(LayerWork& work, const BlockJob& job, Tensors& tensors) {
  const Slot slot = job.branch.block->output_projection();
  const MatrixView& source = work.source.stack(slot)[job.index];
  DampedHessian damped;
  RowBuffer wanted;
  if (work.target(slot).calibrated()) {
    Hessian hessian(source.cols);
    std::optional<OutputDrift> drift;
    if (job.layer_hessian == nullptr && job.branch.joins_linearly()) drift.emplace(source.cols, source.rows);
    const auto add = [&](ConstRows x, std::span<const float> weights) { hessian.add(x, weights, work.backend); };
    OutputProjectionInputs(work, job, add, drift ? &*drift : nullptr).observe(tensors);
    hessian.finish(work.backend);
    damped = {hessian, nullptr, work.backend};
    if (drift && damped.informative()) {
      work.backend.decode(source, 0, wanted.resize(source.rows, source.cols));
      drift->correct(wanted, damped.factor(work.target(slot).spec->group, work.backend), work.backend);
    }
  }
  work.quantize(slot, job.index, damped, wanted);
}

}  // namespace

void fit_block(LayerWork& work, const BlockJob& job) {
  Tensors tensors = work.student;
  fit_input_projections(work, job, tensors);
  fit_inner_matrices(work, job.branch, job.sample, tensors);
  if (job.branch.block->output_projection() != kNoSlot) fit_output_projection(work, job, tensors);
}

void observe_output_inputs(LayerWork& work, const BlockJob& job, InputSink sink) {
  Tensors tensors = work.student;
  for (const Slot slot : job.branch.block->input_projections())
    tensors.replace(slot, {work.student.stack(slot)[job.index]});
  OutputProjectionInputs(work, job, sink, nullptr).observe(tensors);
}

void InletRows::observe(const TokenSample& sample, InputSink sink) const {
  RowBuffer buffer;
  Workspace scratch;
  const Pass pass{work.backend, scratch, {}, {work.streams.student.activations()}};
  for (const TokenBatch& batch : batches_of(sample)) {
    const Rows x = inlet.read(work.student, gather_rows(store, batch.rows, buffer, work.backend.pool()), pass);
    weigh_rows(x, batch.weights, work.backend);
    sink(x, batch.weights);
  }
}

Hessian InletRows::hessian(const TokenSample& sample) const {
  Hessian sum(width());
  observe(sample, [&](ConstRows x, std::span<const float> weights) { sum.add(x, weights, work.backend); });
  sum.finish(work.backend);
  return sum;
}

}  // namespace bitsmith
