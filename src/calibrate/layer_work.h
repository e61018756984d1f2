#pragma once

#include <atomic>
#include <map>

#include "calibrate/layer_job.h"
#include "quant/head_feedback.h"
#include "quant/hessian.h"

// What the steps of one layer's calibration share.
namespace bitsmith {

// A Hessian as GPTQ uses it: shrunk, damped, and factored when a group size first needs it.
class DampedHessian {
 public:
  // Says nothing about the inputs.
  DampedHessian() = default;
  DampedHessian(const Hessian& hessian, const Hessian* prior, Backend& backend, double extra_damping = 0);

  bool informative() const { return estimate_.rows() > 0; }
  // The median of the diagonal, if it is informative.
  double typical_energy() const { return bitsmith::typical_energy(estimate_); }
  // Adds Σ r rᵀ over the rows, scaled to a mean diagonal of `energy`. It comes before the first factor.
  void add_directions(ConstRows rows, double energy, Backend& backend);
  const HessianFactor& factor(int group, Backend& backend);
  const ErrorFeedback& feedback(int group, Backend& backend);

 private:
  RowBuffer estimate_;
  std::map<int, HessianFactor> factors_;  // each until its feedback is made
  std::map<int, ErrorFeedback> feedbacks_;
};

struct MatrixJob {
  const MatrixView& source;
  TensorTarget target;
  DType dtype;
  ConstRows wanted = {};                     // if it has rows, GPTQ comes near these weights in place of the source
  std::span<const HeadFeedback> heads = {};  // it cannot have `wanted` too
};

// Quantizes by the target's method. Without an informative Hessian, or for weights that lie on a grid, kCalibrated is
// kSearch. Several ranks share out the rows.
Quantized quantize_to(const MatrixJob& job, DampedHessian& hessian, Backend& backend);

// At most `count` rows, spread over matrices of one shape.
RowBuffer sample_rows(std::span<const MatrixView> matrices, int64_t count, Backend& backend);
// Whether such a sample lies on grids that `spec` can hold. See quant/exact_grid.h.
bool stays_on_grid(std::span<const MatrixView> matrices, AffineSpec spec, Backend& backend);

class LayerWork {
 public:
  LayerWork(const Weights& source_weights, const LayerSettings& layer_settings, Streams& layer_streams,
            Backend& layer_backend);

  const TensorTarget& target(Slot slot) const { return settings.targets[slot]; }
  bool calibrates_any(std::span<const Slot> slots) const;

  // Quantizes matrix `index` of a tensor by its method, if it has a spec, and returns what the student will multiply
  // by. Only the calibrated method follows `wanted` and `heads`. Threads may work on different matrices.
  MatrixView quantize(Slot slot, int64_t index, DampedHessian& hessian, ConstRows wanted = {},
                      std::span<const HeadFeedback> heads = {});
  // Without statistics.
  void quantize_plainly(Slot slot);
  // Deals out some experts, in this order. `fit` quantizes this rank's matrices of `slots`, and then all ranks have
  // all.
  void share_experts(std::span<const Slot> slots, std::vector<int64_t> experts,
                     FunctionRef<void(std::span<const int64_t>)> fit);
  // Puts a tensor's finished matrices into the student's weights.
  void adopt(Slot slot);

  LayerResult finish();

  const Weights& source;
  const LayerSettings& settings;
  Streams& streams;
  Backend& backend;
  Weights student;
  LayerResult result;

 private:
  std::atomic<int64_t> fallbacks_ = 0;
};

}  // namespace bitsmith
