#include "calibrate/token_sample.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/interrupt.h"
#include "calibrate/piece_sizes.h"
#include "quant/error_sums.h"
#include "quant/median.h"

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

TokenSample thinned(const TokenSample& sample, int64_t most) {
  if (sample.size() <= most) return sample;
  std::vector<float> falling = sample.weights;
  std::ranges::sort(falling, std::greater());
  double rest = std::accumulate(falling.begin(), falling.end(), 0.0), threshold = 0;
  for (int64_t heavy = 0; heavy < most; rest -= falling[heavy++]) {
    threshold = rest / static_cast<double>(most - heavy);
    if (falling[heavy] <= threshold) break;
  }
  if (!(threshold > 0)) return sample;
  TokenSample kept;
  double due = 0.5;
  for (int64_t i = 0; i < sample.size(); ++i) {
    due += std::min(sample.weights[i] / threshold, 1.0);
    if (due < 1) continue;
    due -= 1;
    kept.rows.push_back(sample.rows[i]);
    kept.weights.push_back(std::max(sample.weights[i], static_cast<float>(threshold)));
  }
  return kept;
}

std::vector<TokenBatch> batches_of(const TokenSample& sample) {
  std::vector<TokenBatch> batches;
  for (int half = 0; half < 2; ++half) {
    const int64_t end = sample.size() * (half + 1) / 2;
    for (int64_t first = sample.size() * half / 2; first < end; first += kBatchRows) {
      batches.push_back(sample.batch(first, std::min(kBatchRows, end - first)));
    }
  }
  return batches;
}

Rows gather_rows(const RowStore& store, std::span<const int64_t> rows, RowBuffer& buffer, ThreadPool& pool) {
  check_interrupt();
  const Rows out = buffer.resize(std::ssize(rows), store.cols());
  // Neighbours are read together, which saves system calls when the store is on disk.
  constexpr int64_t kLongestRun = 32;
  pool.parallel_for(ceil_div(out.rows, kLongestRun), [&](int64_t task, int) {
    RowBuffer spilled;
    const int64_t end = std::min(out.rows, (task + 1) * kLongestRun);
    for (int64_t i = task * kLongestRun, run = 0; i < end; i += run) {
      for (run = 1; i + run < end && rows[i + run] == rows[i] + run;) ++run;
      copy_rows(store.read(rows[i], run, spilled), out.slice_rows(i, run));
    }
  });
  return out;
}

void subtract_rows(ConstRows a, ConstRows b, Rows out, ThreadPool& pool) {
  pool.for_each_row(out.rows, out.cols,
                    [&](int64_t row) { std::ranges::transform(a.row(row), b.row(row), out[row], std::minus()); });
}

void weigh_rows(Rows values, std::span<const float> weights, Backend& backend) {
  backend.pool().for_each_row(values.rows, values.cols,
                              [&](int64_t row) { backend.scale(values.slice_rows(row, 1), std::sqrt(weights[row])); });
}

std::vector<float> inverse_row_energies(const LayerSweep& sweep, ThreadPool& pool) {
  std::vector<float> weights(sweep.rows());
  sweep.for_each_chunk(
      [&](int64_t first, ConstRows chunk) { std::ranges::copy(row_energies(chunk, pool), weights.begin() + first); });
  // Relative to the median, and capped so that a row near zero cannot swamp the rest in turn.
  constexpr float kLargestWeight = 16;
  const float usual = median(weights);
  for (float& weight : weights) weight = weight * kLargestWeight > usual ? usual / weight : kLargestWeight;
  return weights;
}

}  // namespace bitsmith
