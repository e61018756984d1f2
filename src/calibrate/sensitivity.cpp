#include "calibrate/sensitivity.h"

#include <algorithm>
#include <cmath>

#include "calibrate/piece_sizes.h"
#include "quant/channel_scales.h"
#include "quant/hessian.h"

namespace bitsmith {

namespace {

// Adds `share` · WᵀW, for the rows W of the readers with the norm's gain folded in, scaled to a mean diagonal of 1.
void add_readers(const Weights& weights, Role norm, std::initializer_list<Role> readers, double share, Rows sum,
                 Backend& backend) {
  Hessian gram(sum.cols);
  RowBuffer band;
  for (const Role role : readers) {
    for (const MatrixView& matrix : weights.stack(role)) {
      for (int64_t first = 0; first < matrix.rows; first += kBandRows) {
        backend.decode(matrix, first, band.resize(std::min(kBandRows, matrix.rows - first), matrix.cols));
        rescale(band, weights.values(norm), {});
        gram.add(band, {}, backend);
      }
      release_mapped(matrix);
    }
  }
  if (!gram.informative()) return;
  const auto factor = static_cast<float>(share / gram.mean_energy());
  for (int64_t i = 0; i < sum.rows; ++i) {
    for (int64_t j = 0; j <= i; ++j) sum[i][j] += factor * gram.sum()[i][j];
  }
}

RowBuffer identity(int64_t size) {
  RowBuffer matrix(size, size);
  for (int64_t i = 0; i < size; ++i) matrix[i][i] = 1;
  return matrix;
}

}  // namespace

RowBuffer embedding_sensitivity(const ModelFiles& source, Backend& backend) {
  RowBuffer sum = identity(source.config().hidden);
  for (int layer = 0; layer < std::min(4, source.config().layer_count()); ++layer) {
    const Weights weights(source, layer);
    const double share = std::pow(0.5, layer);
    add_readers(weights, Role::kMixerNorm, {Role::kQuery, Role::kKey, Role::kValue, Role::kDeltaQkv, Role::kDeltaZ},
                std::pow(0.5, layer) * 3, sum, backend);
    add_readers(weights, Role::kMixerNorm, {Role::kDeltaA, Role::kDeltaB}, share * 0.3, sum, backend);
    add_readers(weights, Role::kFeedForwardNorm, {Role::kRouter}, share * 3, sum, backend);
  }
  return sum;
}

std::optional<HessianFactor> router_sensitivity(const ModelFiles& source, int first_layer, Backend& backend) {
  const ModelConfig& config = source.config();
  constexpr int kLeastBlocks = 12;
  int block = 128;
  while (block > 16 && (config.hidden % block != 0 || config.hidden / block < kLeastBlocks)) block /= 2;
  if (config.experts == 0 || first_layer >= config.layer_count() || config.hidden % block != 0 || 1 == 0)
    return std::nullopt;
  RowBuffer sum = identity(config.hidden);
  for (int layer = first_layer; layer < std::min(first_layer + 4, config.layer_count()); ++layer) {
    add_readers(Weights(source, layer), Role::kFeedForwardNorm, {Role::kRouter}, 1 * std::pow(0.5, layer - first_layer),
                sum, backend);
  }
  return HessianFactor(sum, block, backend);
}

}  // namespace bitsmith
