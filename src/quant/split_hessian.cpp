#include "quant/split_hessian.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "format/affine.h"
#include "quant/hessian_factor.h"

namespace bitsmith {

namespace {

// With H = UᵀU, GPTQ turns independent rounding errors δ into the weight error δ · diag(U) · U⁻ᵀ. On an input x that
// costs |diag(U) · U⁻ᵀ x|² times δ's variance.
double gptq_loss(const HessianFactor& factor, ConstRows inputs, Backend& backend) {
  const RowBuffer whitened = factor.whiten(inputs, backend);
  std::vector<double> losses(whitened.rows());
  backend.pool().for_each_row(whitened.rows(), whitened.cols(), [&](int64_t place) {
    const double pivot = factor.upper()[place][place];
    double squares = 0;
    for (const double value : whitened.view().row(place)) squares += value * value;
    losses[place] = pivot * pivot * squares;
  });
  return std::accumulate(losses.begin(), losses.end(), 0.0);
}

}  // namespace

SplitHessian::SplitHessian(int64_t inputs, int64_t rows)
    : whole_(inputs),
      half_(rows / 2),
      stride_(std::max<int64_t>(ceil_div(rows - half_, kHeldOutRows), 1)),
      held_out_(inputs, ceil_div(rows - half_, stride_)) {}

void SplitHessian::add(ConstRows x, std::span<const float> weights, Backend& backend) {
  const int64_t early = std::clamp<int64_t>(half_ - added_, 0, x.rows), late = x.rows - early;
  if (early > 0) whole_.add(x.slice_rows(0, early), weights.first(early), backend);
  if (early > 0 && added_ + early == half_) first_half_ = whole_.copy(backend);
  if (late > 0) whole_.add(x.slice_rows(early, late), weights.last(late), backend);
  std::vector<int32_t> kept;
  for (int64_t row = early; row < x.rows && held_ + std::ssize(kept) < held_out_.cols(); ++row) {
    if ((added_ + row - half_) % stride_ == 0) kept.push_back(static_cast<int32_t>(row));
  }
  backend.pool().for_each_row(x.cols, 4 * std::ssize(kept), [&](int64_t input) {
    std::ranges::transform(kept, held_out_[input] + held_, [&](int32_t row) { return x[row][input]; });
  });
  held_ += std::ssize(kept);
  added_ += x.rows;
}

double SplitHessian::best_shrinkage(const SplitHessian* prior, Backend& backend) const {
  constexpr double kStart = 2.0 / 3, kStep = 3, kLeast = 0.02, kMost = 20;
  if (!first_half_.informative()) return kMost;
  const int group = whole_.inputs() % 64 == 0 ? 64 : kAffineGroups[0];
  const auto loss_at = [&](double shrinkage) {
    return gptq_loss({first_half_.estimate(shrinkage, prior != nullptr ? &prior->first_half_ : nullptr, backend.pool()),
                      group, backend},
                     held_out_, backend);
  };
  // The loss has one valley, so this walks down it.
  double best = kStart, least_loss = loss_at(best);
  for (const double step : {kStep, 1 / kStep}) {
    for (double next = best * step; next >= kLeast && next <= kMost; next *= step) {
      const double loss = loss_at(next);
      if (!(loss < least_loss)) break;
      best = next;
      least_loss = loss;
    }
    if (best != kStart) break;
  }
  // Two halves of one sample are more alike than the sample and the text met in use. On Granite's experts, the loss
  // on other files of the same kinds is least at 3 to 6 times the halves' best, and on other kinds at more still.
  constexpr double kMarginForOtherText = 8;
  return kMarginForOtherText * best;
}

}  // namespace bitsmith
