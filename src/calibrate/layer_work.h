#pragma once

#include <atomic>
#include <map>

#include "calibrate/layer_job.h"
#include "quant/hessian.h"
#include "quant/hessian_factor.h"

// What the steps of one layer's calibration share.
namespace bitsmith {

// A Hessian as GPTQ uses it: shrunk, damped, and factored when a group size first needs it.
class DampedHessian {
 public:
  // Says nothing about the inputs.
  DampedHessian() = default;
  explicit DampedHessian(const Hessian& hessian, const Hessian* prior = nullptr, double extra_damping = 0);

  explicit DampedHessian(RowBuffer lower_triangle) : estimate_(std::move(lower_triangle)) {}

  bool informative() const { return estimate_.rows() > 0; }
  const HessianFactor& factor(int group, Backend& backend);

 private:
  RowBuffer estimate_;
  std::map<int, HessianFactor> factors_;
};

struct MatrixJob {
  const MatrixView& source;
  TensorTarget target;
  DType dtype;
  ConstRows input_map = {};                 // if it has rows, source · input_map is to be rounded
  ConstRows wanted = {};                    // if it has rows, the weights to come near in place of that
  const HessianFactor* steering = nullptr;  // needs `wanted`
};

// Quantizes by the target's method. Without an informative Hessian, kCalibrated is kSearch.
Quantized quantize_to(const MatrixJob& job, DampedHessian& hessian, Backend& backend);

class LayerWork {
 public:
  LayerWork(const Weights& source_weights, const LayerSettings& layer_settings, Streams& layer_streams,
            Backend& layer_backend);

  const TensorTarget& target(Slot slot) const { return settings.targets[slot]; }

  // A source matrix as floats, times `input_map` if that has rows.
  RowBuffer load(const MatrixView& matrix, ConstRows input_map = {}) const;
  // Quantizes matrix `index` of a tensor by its method, if it has a spec, and returns what the student will multiply
  // by. Only the calibrated method follows `input_map` and `wanted`. Threads may work on different matrices.
  MatrixView quantize(Slot slot, int64_t index, DampedHessian& hessian, ConstRows input_map = {},
                      ConstRows wanted = {});
  // Puts a tensor's finished matrices into the student's weights.
  void adopt(Slot slot);
  // New values for an unquantized matrix, in the result and in the student's weights.
  void change_unquantized(Slot slot, ConstRows values);

  LayerResult finish();

  const Weights& source;
  const LayerSettings& settings;
  Streams& streams;
  Backend& backend;
  Weights student;
  LayerResult result;
  std::optional<HessianFactor> steering;  // for writers

 private:
  std::atomic<int64_t> fallbacks_ = 0;
};

}  // namespace bitsmith
