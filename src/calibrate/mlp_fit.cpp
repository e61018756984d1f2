#include "calibrate/mlp_fit.h"

#include "quant/output_drift.h"

namespace bitsmith {

namespace {

Rows normed_rows(const LayerWork& work, Role norm, std::span<const int64_t> rows, RowBuffer& buffer) {
  const Rows x = gather_rows(work.streams.student.hidden(), rows, buffer);
  work.backend.rms_norm(x, work.student.values(norm), work.source.config().norm_epsilon, x);
  return x;
}

class MlpFit {
 public:
  MlpFit(LayerWork& work, const MlpRoles& roles, ConstRows input_map, const TokenSample& sample)
      : work_(work),
        backend_(work.backend),
        roles_(roles),
        sample_(sample),
        gate_(work.load(source(roles.gate), input_map)),
        up_(work.load(source(roles.up), input_map)),
        down_(work.load(source(roles.down))) {}

  void run(InputModel inputs) {
    const MatrixView gate = work_.quantize(roles_.gate, roles_.index, inputs, {}, gate_);
    const MatrixView up = work_.quantize(roles_.up, roles_.index, inputs, {}, up_);
    inputs = {};
    InputModel hidden = work_.target(roles_.down).calibrated() ? observe_hidden(gate, up) : InputModel();
    work_.quantize(roles_.down, roles_.index, hidden, {}, down_);
  }

 private:
  const MatrixView& source(Role role) const { return work_.source.stack(role)[roles_.index]; }
  int64_t width() const { return down_.cols(); }
  int down_group() const { return work_.target(roles_.down).spec->group; }

  void add_bias(Role role, Rows y) const {
    if (work_.source.has(role)) backend_.add({work_.source.values(role).data(), y.rows, y.cols, 0}, y);
  }

  Rows hidden_of(ConstRows x, const MatrixView& gate, const MatrixView& up) {
    const Product products[] = {{&gate, hidden_.resize(x.rows, width())}, {&up, spare_.resize(x.rows, width())}};
    backend_.matmul(x, products, {kStudentActivations});
    add_bias(Role::kMlpGateBias, hidden_);
    add_bias(Role::kMlpUpBias, spare_);
    backend_.glu(Nonlinearity::kSilu, hidden_, spare_);
    return hidden_;
  }

  Rows misses_of(const TokenBatch& batch, ConstRows hidden) {
    const Rows misses = misses_.resize(hidden.rows, down_.rows());
    backend_.matmul(dense_view(down_), hidden, misses);
    add_bias(Role::kMlpDownBias, misses);
    backend_.add(gather_rows(work_.streams.student.hidden(), batch.rows, spare_), misses);
    subtract_rows(gather_rows(work_.streams.teacher.hidden(), batch.rows, spare_), misses, misses);
    return misses;
  }

  InputModel observe_hidden(const MatrixView& gate, const MatrixView& up) {
    // An expert is one of several, so it cannot aim at the teacher's rows.
    const bool correct = !work_.settings.independent && !work_.source.kind().experts;
    Hessian hessian(width());
    OutputDrift drift(correct ? width() : 0, down_.rows());
    for_each_batch(sample_, [&](const TokenBatch& batch) {
      const Rows x = normed_rows(work_, Role::kFeedForwardNorm, batch.rows, x_);
      const Rows hidden = hidden_of(x, gate, up);
      const Rows misses = correct ? misses_of(batch, hidden) : Rows();
      weigh_rows(hidden, batch.weights);
      hessian.add(hidden, batch.weights, backend_);
      weigh_rows(misses, batch.weights);
      if (correct) drift.add(batch.half, hidden, misses, backend_);
    });
    InputModel model(hessian);
    if (correct && model.informative()) drift.correct(down_, model.factor(down_group(), backend_), backend_);
    return model;
  }

  LayerWork& work_;
  Backend& backend_;
  MlpRoles roles_;
  const TokenSample& sample_;
  RowBuffer gate_, up_, down_;  // unrounded
  RowBuffer x_, hidden_, misses_, spare_;
};

}  // namespace

void fit_mlp(LayerWork& work, const MlpRoles& roles, InputModel inputs, ConstRows input_map,
             const TokenSample& sample) {
  MlpFit(work, roles, input_map, sample).run(std::move(inputs));
}

Hessian normed_hessian(const LayerWork& work, Role norm, const TokenSample& sample) {
  Hessian hessian(work.source.config().hidden);
  RowBuffer buffer;
  for_each_batch(sample, [&](const TokenBatch& batch) {
    const Rows x = normed_rows(work, norm, batch.rows, buffer);
    weigh_rows(x, batch.weights);
    hessian.add(x, batch.weights, work.backend);
  });
  return hessian;
}

}  // namespace bitsmith
