#pragma once

#include <atomic>
#include <map>

#include "calibrate/layer_job.h"
#include "quant/hessian.h"
#include "quant/hessian_factor.h"

// What the steps of one layer's calibration share.
namespace bitsmith {

// A Hessian's estimate, factored when a group size first needs it.
class InputModel {
 public:
  // Says nothing about the inputs.
  InputModel() = default;
  explicit InputModel(const Hessian& hessian, const Hessian* prior = nullptr, double extra_damping = 0);

  explicit InputModel(RowBuffer lower_triangle) : estimate_(std::move(lower_triangle)) {}

  bool informative() const { return estimate_.rows() > 0; }
  const HessianFactor& factor(int group, Backend& backend);

 private:
  RowBuffer estimate_;
  std::map<int, HessianFactor> factors_;
};

struct MatrixJob {
  const MatrixView& source;
  RoleTarget target;
  DType dtype;
  ConstRows input_map = {};                 // if it has rows, source · input_map is to be rounded
  ConstRows wanted = {};                    // if it has rows, the weights to come near in place of that
  const HessianFactor* steering = nullptr;  // needs `wanted`
};

// Quantizes by the target's method. Without informative inputs, kCalibrated is kSearch.
Quantized quantize_to(const MatrixJob& job, InputModel& inputs, Backend& backend);

class LayerWork {
 public:
  LayerWork(const Weights& source_weights, const LayerSettings& layer_settings, Streams& layer_streams,
            Backend& layer_backend);

  const RoleTarget& target(Role role) const { return settings.targets[static_cast<size_t>(role)]; }
  RoleResult& result_of(Role role) { return result.roles[static_cast<size_t>(role)]; }

  // A source matrix as floats, times `input_map` if that has rows.
  RowBuffer load(const MatrixView& matrix, ConstRows input_map = {}) const;
  // Quantizes matrix `index` of a role by its method, if it has a spec, and returns what the student will multiply by.
  // Only the calibrated method follows `input_map` and `wanted`. Threads may work on different matrices.
  MatrixView quantize(Role role, int64_t index, InputModel& inputs, ConstRows input_map = {}, ConstRows wanted = {});
  // Puts a role's finished matrices into the student's weights.
  void adopt(Role role);
  // New values for an unquantized matrix, in the result and in the student's weights.
  void change_unquantized(Role role, ConstRows values);

  LayerResult finish();

  const Weights& source;
  const LayerSettings& settings;
  Streams& streams;
  Backend& backend;
  Weights student;
  LayerResult result;
  std::optional<HessianFactor> steering;  // for the matrices that are added to the hidden rows

 private:
  std::atomic<int64_t> fallbacks_ = 0;
};

}  // namespace bitsmith
