#include "calibrate/inner_fit.h"

#include <algorithm>

namespace bitsmith {

namespace {

// A Hessian for each matrix of one slot.
class InnerInputs : public Observer {
 public:
  InnerInputs(const TensorInfo& tensor, const TokenSample& sample, Backend& backend)
      : slot_(tensor.slot), sample_(sample), backend_(backend), relayed_(backend.team().size() > 1) {
    for (int64_t head = 0; head < tensor.count; ++head) hessians.emplace_back(tensor.cols);
  }

  bool on_output_projection(ConstRows) override { return false; }

  bool on_inner_input(Slot slot, ConstRows x) override {
    if (slot != slot_) return true;
    relayed_ ? backend_.copy(x, waiting_.resize(x.rows, x.cols)) : add(x);
    return false;
  }

  // Among ranks, a chunk's inputs go to all before they are added.
  void carry(Parcel& parcel) { parcel.buffer(waiting_); }
  void add_relayed() {
    if (relayed_) add(waiting_);
  }

  std::vector<Hessian> hessians;

 private:
  void add(ConstRows x) {
    const int64_t heads = std::ssize(hessians);
    const TokenBatch batch = sample_.batch(seen_, std::min(x.rows / heads, sample_.size() - seen_));
    const Rows rows = buffer_.resize(std::ssize(batch.rows), x.cols);
    for (int64_t head = 0; head < heads; ++head) {
      copy_rows({x[head], rows.rows, x.cols, x.stride * heads}, rows);
      weigh_rows(rows, batch.weights, backend_);
      hessians[head].add(rows, batch.weights, backend_);
    }
    seen_ += rows.rows;
  }

  Slot slot_;
  const TokenSample& sample_;
  Backend& backend_;
  bool relayed_;
  int64_t seen_ = 0;
  RowBuffer buffer_, waiting_;
};

void fit_on_observed_inputs(LayerWork& work, std::span<const Slot> slots, const TokenSample& sample, Tensors& tensors,
                            FunctionRef<void(Rows, const Pass&)> run) {
  for (const Slot slot : slots) {
    if (!work.target(slot).spec) continue;
    InnerInputs inputs(work.source.layer().tensors[slot], sample, work.backend);
    if (work.target(slot).calibrated()) {
      const auto held = tensors.hold(work.backend);
      const auto observe = [&](int64_t, Rows residual, Pass pass) {
        pass.observer = &inputs;
        run(residual, pass);
      };
      work.streams.student.relay_chunks(
          sample.size(), observe, [&](Parcel& parcel) { inputs.carry(parcel); },
          [&](int64_t) { inputs.add_relayed(); });
    }
    std::vector<MatrixView> fitted;
    for (Hessian& each : inputs.hessians) {
      each.finish(work.backend);
      DampedHessian hessian(each, nullptr, work.backend);
      fitted.push_back(work.quantize(slot, std::ssize(fitted), hessian));
    }
    tensors.replace(slot, std::move(fitted));
  }
}

}  // namespace

void fit_inner_matrices(LayerWork& work, const Branch& branch, const TokenSample& sample, Tensors& tensors) {
  fit_on_observed_inputs(work, branch.block->inner(), sample, tensors,
                         [&](Rows residual, const Pass& pass) { branch.forward(tensors, residual, pass); });
}

void fit_inlet(LayerWork& work, const Inlet& inlet, const TokenSample& sample) {
  fit_on_observed_inputs(work, inlet.inner(), sample, work.student,
                         [&](Rows residual, const Pass& pass) { inlet.read(work.student, residual, pass); });
}

}  // namespace bitsmith
