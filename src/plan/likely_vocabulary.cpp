#include "plan/likely_vocabulary.h"

#include <algorithm>
#include <numeric>

#include "eval/score_kernels.h"

namespace bitsmith {

namespace {

constexpr int64_t kLogitRows = 144;

std::vector<float> summed_probabilities(const HeadInput& model, Backend& backend) {
  const ScoreKernels& kernels = score_kernels(active_isa());
  const int64_t vocabulary = model.head.rows;
  std::vector<float> sums(vocabulary);
  // In tiles, since a device holds the weights of a product as floats.
  constexpr int64_t kTileTokens = 16'384;
  std::vector<MatrixView> tiles;
  for (int64_t token = 0; token < vocabulary; token += kTileTokens)
    tiles.push_back(model.head.slice_rows(token, std::min(kTileTokens, vocabulary - token)));
  std::vector<DeviceHold> held;
  for (const MatrixView& tile : tiles) held.push_back(backend.hold({&tile, 1}));
  RowBuffer spilled, logits;
  for (int64_t first = 0; first < model.rows->rows(); first += kLogitRows) {
    const ConstRows x = model.rows->read(first, std::min(kLogitRows, model.rows->rows() - first), spilled);
    logits.resize(x.rows, vocabulary);
    std::vector<Product> products;
    for (const MatrixView& tile : tiles)
      products.push_back({&tile, logits.view().slice_cols(std::ssize(products) * kTileTokens, tile.rows)});
    backend.matmul(x, products, {.activations = model.activations, .bulk = true});
    if (model.cap != 0) backend.soft_cap(logits, model.cap);
    backend.pool().parallel_for(x.rows, [&](int64_t row, int) {
      const LogitSummary summary = kernels.summarize(logits[row], vocabulary, logits[row]);
      backend.scale(logits.view().slice_rows(row, 1), static_cast<float>(1 / summary.exp_sum));
    });
    for (int64_t row = 0; row < x.rows; ++row)
      backend.add(logits.view().slice_rows(row, 1), {sums.data(), 1, vocabulary});
  }
  // Scoring reports logits that are not finite; sorting must not meet them.
  std::ranges::replace_if(sums, [](float sum) { return !(sum >= 0); }, 0);
  return sums;
}

}  // namespace

int64_t likely_vocabulary_size(int64_t vocabulary) {
  return std::min(vocabulary, std::max<int64_t>(8192, vocabulary / 16));
}

RowBuffer likely_head_rows(const HeadInput& model, Backend& backend) {
  std::vector<int32_t> tokens(model.head.rows);
  std::iota(tokens.begin(), tokens.end(), 0);
  if (const int64_t size = likely_vocabulary_size(model.head.rows); size < model.head.rows) {
    const std::vector<float> sums = summed_probabilities(model, backend);
    std::ranges::stable_sort(tokens, std::greater(), [&](int32_t token) { return sums[token]; });
    tokens.resize(size);
    std::ranges::sort(tokens);
  }
  RowBuffer rows(std::ssize(tokens), model.head.cols);
  backend.pool().for_each_row(rows.rows(), rows.cols(), [&](int64_t row) {
    backend.decode(model.head, tokens[row], rows.view().slice_rows(row, 1));
  });
  return rows;
}

int64_t likely_head_scratch_bytes(int64_t vocabulary, int64_t rows) {
  return likely_vocabulary_size(vocabulary) < vocabulary ? 4 * vocabulary * (std::min(rows, kLogitRows) + 3) : 0;
}

}  // namespace bitsmith
