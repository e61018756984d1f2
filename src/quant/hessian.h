#pragma once

#include <span>
#include <vector>

#include "quant/product_sum.h"

namespace bitsmith {

// For Hessian::estimate. On people's text this does better than what cross-validation picks for each matrix.
inline constexpr double kCalibrationShrinkage = 5;

// H = Σ weight · x xᵀ over the inputs x of one matrix. A row's error e changes the outputs by e H eᵀ, squared.
class Hessian {
 public:
  explicit Hessian(int64_t inputs) : sum_(inputs, inputs, true) {}
  // One for each choice of the rows, all in one product.
  static std::vector<Hessian> of_choices(DeviceRows& x, int64_t inputs, std::span<const WeightedRows> choices);

  // Row i of `x` has been multiplied by √weights[i] already.
  void add(ConstRows x, std::span<const float> weights, Backend& backend);
  // After the last rows, and before anything is read.
  void finish(Backend& backend) { sum_.finish(backend); }

  int64_t inputs() const { return sum_.rows(); }
  ConstRows sum() const { return sum_.values(); }
  // How many equally weighted tokens would give as steady an estimate.
  double effective_tokens() const { return squared_weight_ > 0 ? weight_ * weight_ / squared_weight_ : 0; }
  // Of the diagonal.
  double mean_energy() const;
  // False if the inputs were all zero, or not all finite.
  bool informative() const;

  // The lower triangle of an estimate that holds up on other text, at the scale of the sum. The fewer the tokens, the
  // nearer it is to `prior` if that is given, and to a diagonal matrix, which counts as `shrinkage` tokens for each
  // input.
  RowBuffer estimate(double shrinkage, const Hessian* prior, ThreadPool& pool) const;

 private:
  void count(std::span<const float> weights);

  ProductSum sum_;  // lower triangle
  double weight_ = 0, squared_weight_ = 0;
};

// The median of the diagonal. Unlike the mean, it ignores the few huge channels that trained models have.
double typical_energy(ConstRows hessian);

}  // namespace bitsmith
