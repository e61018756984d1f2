#include "quant/output_drift.h"

#include <algorithm>
#include <cmath>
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

RowBuffer fold_columns(ConstRows values, int64_t cols, Backend& backend) {
  RowBuffer folded(values.rows, cols);
  for (int64_t first = 0; first < values.cols; first += cols) {
    const int64_t count = std::min(cols, values.cols - first);
    backend.add(values.slice_cols(first, count), folded.view().slice_cols(0, count));
  }
  return folded;
}

}  // namespace

void OutputDrift::add(ConstRows x, Rows errors, int64_t first_half, Backend& backend) {
  limit_outliers(errors, backend);
  sum_.add(x, errors, backend);
  first_half_.add(x.slice_rows(0, first_half),
                  fold_columns(errors.slice_rows(0, first_half), first_half_.cols(), backend), backend);
}

double OutputDrift::correct(Rows weights, const HessianFactor& factor, Backend& backend) {
  sum_.finish(backend);
  first_half_.finish(backend);
  RowBuffer sum = factor.whiten(sum_.values(), backend);
  const RowBuffer both = fold_columns(sum, first_half_.cols(), backend),
                  first = factor.whiten(first_half_.values(), backend);
  // Each half is half the signal plus noise of its own, so their product measures the signal alone.
  double signal = 0, total = 0;
  for (int64_t i = 0; i < both.rows(); ++i) {
    for (int64_t j = 0; j < both.cols(); ++j) {
      signal += 4.0 * first[i][j] * (both[i][j] - first[i][j]);
      total += double{both[i][j]} * both[i][j];
    }
  }
  if (!(signal > 0) || !std::isfinite(total)) return 0;
  const auto share = static_cast<float>(signal / total);
  const RowBuffer change = factor.unwhiten(std::move(sum), backend);
  // A few rows together, so that each cache line of the change is read once.
  constexpr int64_t kRows = 16;
  backend.pool().parallel_for(ceil_div(weights.rows, kRows), [&](int64_t task, int) {
    const int64_t end = std::min(weights.rows, (task + 1) * kRows);
    for (int64_t j = 0; j < weights.cols; ++j) {
      for (int64_t row = task * kRows; row < end; ++row) weights[row][j] += share * change[j][row];
    }
  });
  return share;
}

}  // namespace bitsmith
