#include "calibrate/token_sample.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/interrupt.h"
#include "calibrate/piece_sizes.h"

namespace bitsmith {

TokenBatch TokenSample::batch(int64_t first, int64_t count) const {
  return {std::span(rows).subspan(first, count), std::span(weights).subspan(first, count),
          std::clamp<int64_t>(size() / 2 - first, 0, count)};
}

TokenSample every_token(std::vector<float> weights) {
  std::vector<int64_t> rows(weights.size());
  std::iota(rows.begin(), rows.end(), 0);
  return {std::move(rows), std::move(weights)};
}

TokenSample unweighted_tokens(const LayerSweep& sweep) { return every_token(std::vector<float>(sweep.rows(), 1)); }

void for_each_batch(const TokenSample& sample, FunctionRef<void(const TokenBatch&)> visit) {
  for (int half = 0; half < 2; ++half) {
    const int64_t end = sample.size() * (half + 1) / 2;
    for (int64_t first = sample.size() * half / 2; first < end; first += kBatchRows) {
      check_interrupt();
      const int64_t count = std::min(kBatchRows, end - first);
      visit(sample.batch(first, count));
    }
  }
}

Rows gather_rows(const RowStore& store, std::span<const int64_t> rows, RowBuffer& buffer) {
  const Rows out = buffer.resize(std::ssize(rows), store.cols());
  RowBuffer spilled;
  // Neighbours are read together, which saves system calls when the store is on disk.
  constexpr int64_t kLongestRun = 64;
  for (int64_t i = 0, run = 0; i < out.rows; i += run) {
    for (run = 1; run < std::min(kLongestRun, out.rows - i) && rows[i + run] == rows[i] + run;) ++run;
    copy_rows(store.read(rows[i], run, spilled), out.slice_rows(i, run));
  }
  return out;
}

void subtract_rows(ConstRows a, ConstRows b, Rows out) {
  for (int64_t row = 0; row < out.rows; ++row) std::ranges::transform(a.row(row), b.row(row), out[row], std::minus());
}

void weigh_rows(Rows values, std::span<const float> weights) {
  for (int64_t row = 0; row < values.rows; ++row) {
    const float root = std::sqrt(weights[row]);
    for (float& value : values.row(row)) value *= root;
  }
}

std::vector<float> inverse_row_energies(const LayerSweep& sweep) {
  std::vector<float> weights;
  sweep.for_each_chunk([&](int64_t, ConstRows chunk) {
    for (int64_t row = 0; row < chunk.rows; ++row) {
      double energy = 0;
      for (const double value : chunk.row(row)) energy += value * value;
      weights.push_back(static_cast<float>(std::fmin(energy, 1e30)));
    }
  });
  // Relative to the median, and capped so that a row near zero cannot swamp the rest in turn.
  constexpr float kLargestWeight = 16;
  std::vector<float> sorted = weights;
  std::ranges::nth_element(sorted, sorted.begin() + std::ssize(sorted) / 2);
  const float median = sorted[sorted.size() / 2];
  for (float& weight : weights) weight = weight * kLargestWeight > median ? median / weight : kLargestWeight;
  return weights;
}

}  // namespace bitsmith
