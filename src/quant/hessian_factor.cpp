#include "quant/hessian_factor.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"

namespace bitsmith {

namespace {

// Places are taken in bands. What lies outside a band reaches it in one large product, which is nearly all of the work.
int64_t band_size(int group) { return round_up(256, group); }

constexpr GemmOptions subtract(bool transpose_a, Activations rounding = Activations::kFloat) {
  return {.transpose_a = transpose_a, .alpha = -1, .accumulate = true, .rounding = rounding};
}

std::vector<int> groups_by_rising_energy(ConstRows hessian, int group) {
  std::vector<double> energy(hessian.rows / group);
  for (int64_t i = 0; i < hessian.rows; ++i) energy[i / group] += hessian[i][i];
  std::vector<int> order(hessian.rows);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int input) { return energy[input / group]; });
  return order;
}

// Cholesky of a full symmetric block in place, taking the smallest pivot first. `taken` gets the order of the pivots.
bool factor_smallest_first(Rows block, std::span<int> taken) {
  const int64_t size = block.rows;
  std::iota(taken.begin(), taken.end(), 0);
  for (int64_t j = 0; j < size; ++j) {
    int64_t pivot = j;
    for (int64_t k = j + 1; k < size; ++k) pivot = block[k][k] < block[pivot][pivot] ? k : pivot;
    if (!(block[pivot][pivot] > 0)) return false;
    std::swap(taken[j], taken[pivot]);
    for (int64_t k = 0; k < size; ++k) std::swap(block[j][k], block[pivot][k]);
    for (int64_t k = 0; k < size; ++k) std::swap(block[k][j], block[k][pivot]);
    const float root = std::sqrt(block[j][j]);
    for (int64_t k = 0; k < size; ++k) block[j][k] = k < j ? 0 : block[j][k] / root;
    for (int64_t i = j + 1; i < size; ++i) {
      const float factor = block[j][i];
      for (int64_t k = j + 1; k < size; ++k) block[i][k] -= factor * block[j][k];
    }
  }
  return true;
}

void invert_block(ConstRows upper, Rows inverse) {
  fill_rows(inverse, 0);
  for (int64_t i = upper.rows - 1; i >= 0; --i) {
    float* row = inverse[i];
    row[i] = 1;
    for (int64_t k = i + 1; k < upper.rows; ++k) {
      const float factor = upper[i][k], *later = inverse[k];
      for (int64_t j = k; j < upper.rows; ++j) row[j] -= factor * later[j];
    }
    for (int64_t j = i; j < upper.rows; ++j) row[j] /= upper[i][i];
  }
}

// The columns of a triangular solve are independent. It calls solve(first column, their number).
void for_each_strip(int64_t cols, Backend& backend, FunctionRef<void(int64_t, int64_t)> solve) {
  const int64_t width = round_up(ceil_div(std::max<int64_t>(cols, 1), backend.cuts_for_gemm()), 64);
  backend.pool().parallel_for(ceil_div(cols, width),
                              [&](int64_t strip, int) { solve(strip * width, std::min(width, cols - strip * width)); });
}

template <class T>
void reorder(T* values, std::span<const int> from, std::vector<T>& scratch) {
  scratch.assign(values, values + from.size());
  for (size_t i = 0; i < from.size(); ++i) values[i] = scratch[from[i]];
}

}  // namespace

HessianFactor::HessianFactor(ConstRows hessian, int group, Backend& backend) : group_(group) {
  BITSMITH_CHECK(hessian.rows % group == 0);
  for (float damping = 0; !factor(hessian, damping, backend); damping = std::max(1e-3F, 10 * damping)) {
    BITSMITH_CHECK(damping < 1e9F);
  }
}

bool HessianFactor::factor(ConstRows hessian, float damping, Backend& backend) {
  const int64_t size = hessian.rows;
  order_ = groups_by_rising_energy(hessian, group_);
  const Rows upper = upper_.resize(size, size);
  // Block by block, so that reading across the diagonal stays in the cache.
  backend.pool().parallel_for(size / group_, [&](int64_t band, int) {
    const int64_t top = band * group_;
    fill_rows(upper.slice_rows(top, group_).slice_cols(0, top), 0);
    for (int64_t left = top; left < size; left += group_) {
      for (int64_t i = top; i < top + group_; ++i) {
        for (int64_t j = left; j < left + group_; ++j) {
          upper[i][j] = hessian[std::max(order_[i], order_[j])][std::min(order_[i], order_[j])];
        }
      }
    }
  });
  block_inverses_.resize(size, group_);
  for (int64_t i = 0; i < size; ++i) upper_[i][i] *= 1 + damping;
  for (int64_t first = 0; first < size; first += group_) {
    if (!factor_block(first, backend)) return false;
  }
  return true;
}

bool HessianFactor::factor_block(int64_t first, Backend& backend) {
  const int64_t width = inputs() - first;
  const Rows done = upper_.view().slice_rows(0, first).slice_cols(first, width);
  const Rows panel = upper_.view().slice_rows(first, group_).slice_cols(first, width);
  const int64_t band = band_size(group_), band_start = first / band * band;
  if (first == band_start) {
    const int64_t rows = std::min(band, width);
    backend.gemm(done.slice_cols(0, rows), done, upper_.view().slice_rows(first, rows).slice_cols(first, width),
                 subtract(true, Activations::kInt16));
  } else {
    const ConstRows near = done.slice_rows(band_start, first - band_start);
    backend.gemm(near.slice_cols(0, group_), near, panel, subtract(true));
    fill_rows(upper_.view().slice_rows(first, group_).slice_cols(band_start, near.rows), 0);
  }

  std::vector<int> taken(group_), spare_order;
  if (!factor_smallest_first(panel.slice_cols(0, group_), taken)) return false;
  reorder(&order_[first], taken, spare_order);
  backend.pool().parallel_for(first / group_, [&](int64_t block, int) {
    std::vector<float> spare_row;
    for (int64_t i = 0; i < group_; ++i) reorder(done[block * group_ + i], taken, spare_row);
  });
  invert_block(panel.slice_cols(0, group_), block_inverses_.view().slice_rows(first, group_));
  if (width == group_) return true;

  const Rows rest = panel.slice_cols(group_, width - group_);
  RowBuffer reordered(group_, rest.cols);
  for (int i = 0; i < group_; ++i) std::ranges::copy(rest.row(taken[i]), reordered[i]);
  backend.gemm(block_inverse(first), reordered, rest, {.transpose_a = true});
  return true;
}

RowBuffer HessianFactor::whiten(ConstRows values, Backend& backend) const {
  RowBuffer whitened;
  whitened.resize(inputs(), values.cols);
  for_each_strip(values.cols, backend, [&](int64_t left, int64_t width) {
    const Rows result = whitened.view().slice_cols(left, width);
    for (int64_t i = 0; i < inputs(); ++i) std::copy_n(values[order_[i]] + left, width, result[i]);
    const auto take_off = [&](int64_t from, int64_t first, int64_t count, Activations rounding) {
      backend.gemm(upper().slice_rows(from, first - from).slice_cols(first, count),
                   result.slice_rows(from, first - from), result.slice_rows(first, count), subtract(true, rounding));
    };
    for (int64_t first = 0, band = band_size(group_); first < inputs(); first += group_) {
      if (first % band == 0) take_off(0, first, std::min(band, inputs() - first), Activations::kInt16);
      take_off(first / band * band, first, group_, Activations::kFloat);
      const Rows solved = result.slice_rows(first, group_);
      backend.gemm(block_inverse(first), RowBuffer(solved), solved, {.transpose_a = true});
    }
  });
  return whitened;
}

RowBuffer HessianFactor::unwhiten(RowBuffer values, Backend& backend) const {
  RowBuffer result;
  result.resize(inputs(), values.cols());
  for_each_strip(values.cols(), backend, [&](int64_t left, int64_t width) {
    const Rows strip = values.view().slice_cols(left, width);
    const auto take_off = [&](int64_t first, int64_t end, int64_t until, Activations rounding) {
      backend.gemm(upper().slice_rows(first, end - first).slice_cols(end, until - end),
                   strip.slice_rows(end, until - end), strip.slice_rows(first, end - first), subtract(false, rounding));
    };
    for (int64_t end = inputs(), band = band_size(group_); end > 0; end -= group_) {
      const int64_t first = end - group_, band_end = std::min(round_up(end, band), inputs());
      if (end == band_end) take_off(first / band * band, end, inputs(), Activations::kInt16);
      take_off(first, end, band_end, Activations::kFloat);
      const Rows solved = strip.slice_rows(first, group_);
      backend.gemm(block_inverse(first), RowBuffer(solved), solved, {});
      for (int i = 0; i < group_; ++i) std::copy_n(solved[i], width, result[order_[first + i]] + left);
    }
  });
  return result;
}

}  // namespace bitsmith
