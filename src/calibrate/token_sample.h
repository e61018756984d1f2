#pragma once

#include <span>
#include <vector>

#include "model/layer_sweep.h"

namespace bitsmith {

struct TokenBatch {
  std::span<const int64_t> rows;
  std::span<const float> weights;
  int64_t first_half;  // how many of these rows lie in the first half of their sample
};

// Rows of a sweep, in rising order, and how much an error at each matters.
struct TokenSample {
  std::vector<int64_t> rows;
  std::vector<float> weights;

  int64_t size() const { return std::ssize(rows); }
  TokenBatch batch(int64_t first, int64_t count) const;
};

TokenSample every_token(std::vector<float> weights);
TokenSample unweighted_tokens(const LayerSweep& sweep);

// About `most` of the tokens. Those below a threshold of weight are kept in proportion to theirs, and then count as the
// threshold, so that every sum is right on average.
TokenSample thinned(const TokenSample& sample, int64_t most);

// None lies in both halves.
std::vector<TokenBatch> batches_of(const TokenSample& sample);
// Safe from any thread.
Rows gather_rows(const RowStore& store, std::span<const int64_t> rows, RowBuffer& buffer, ThreadPool& pool);
// out = a − b, where `out` may be either.
void subtract_rows(ConstRows a, ConstRows b, Rows out, ThreadPool& pool);
// Multiplies each row by the root of its weight.
void weigh_rows(Rows values, std::span<const float> weights, Backend& backend);

// Later layers see a row only through a norm, so an error counts relative to the row's size. This gives each row the
// inverse of its mean square, which also keeps the few huge rows of trained models from swamping the statistics.
std::vector<float> inverse_row_energies(const LayerSweep& sweep, ThreadPool& pool);

}  // namespace bitsmith
