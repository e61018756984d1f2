#include "quant/output_drift.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "quant/error_sums.h"
#include "quant/median.h"

namespace bitsmith {

namespace {

// A token that becomes an attention sink in only one of the two models has an error thousands of times the usual.
// Least squares would spoil the matrix for all other tokens to mend it.
void limit_outliers(Rows errors, Backend& backend) {
  // Over the median's length. Nearly all other tokens are within it.
  constexpr float kLongest = 4;
  const std::vector<float> energies = row_energies(errors, backend.pool());
  const float limit = kLongest * kLongest * median(energies);
  for (int64_t row = 0; row < errors.rows; ++row) {
    if (energies[row] > limit) backend.scale(errors.slice_rows(row, 1), std::sqrt(limit / energies[row]));
  }
}

}  // namespace

void OutputDrift::add(ConstRows x, Rows errors, int64_t first_half, Backend& backend) {
  limit_outliers(errors, backend);
  const auto add_rows = [&](RowBuffer& sum, int64_t first, int64_t count) {
    if (count == 0) return;
    backend.gemm(x.slice_rows(first, count), errors.slice_rows(first, count), sum,
                 {.transpose_a = true, .accumulate = true, .bf16 = true});
  };
  add_rows(halves_[0], 0, first_half);
  add_rows(halves_[1], first_half, x.rows - first_half);
}

double OutputDrift::correct(Rows weights, const HessianFactor& factor, Backend& backend) const {
  RowBuffer sum = factor.whiten(halves_[0], backend);
  const RowBuffer second = factor.whiten(halves_[1], backend);
  // Each half is half the signal plus noise of its own, so their product measures the signal alone.
  std::vector<double> signals(sum.rows()), totals(sum.rows());
  backend.pool().for_each_row(sum.rows(), sum.cols(), [&](int64_t i) {
    double row_signal = 0, row_total = 0;
    for (int64_t j = 0; j < sum.cols(); ++j) {
      row_signal += 4.0 * sum[i][j] * second[i][j];
      sum[i][j] += second[i][j];
      row_total += double{sum[i][j]} * sum[i][j];
    }
    signals[i] = row_signal;
    totals[i] = row_total;
  });
  const double signal = std::accumulate(signals.begin(), signals.end(), 0.0);
  const double total = std::accumulate(totals.begin(), totals.end(), 0.0);
  if (!(signal > 0) || !std::isfinite(total)) return 0;
  const auto share = static_cast<float>(signal / total);
  const RowBuffer change = factor.unwhiten(std::move(sum), backend);
  backend.pool().for_each_row(weights.rows, weights.cols, [&](int64_t row) {
    for (int64_t j = 0; j < weights.cols; ++j) weights[row][j] += share * change[j][row];
  });
  return share;
}

}  // namespace bitsmith
