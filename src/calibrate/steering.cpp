#include "calibrate/steering.h"

#include <algorithm>
#include <cmath>

#include "blocks/mixture.h"
#include "calibrate/piece_sizes.h"
#include "quant/hessian.h"

namespace bitsmith {

namespace {

constexpr int kLayersAhead = 4;

// Adds `share` · WᵀW, for the rows W of the readers with the norm's gain folded in, scaled to a mean diagonal of 1.
void add_readers(const Weights& weights, const Norm& norm, std::span<const Slot> readers, double share, Rows sum,
                 Backend& backend) {
  Hessian gram(sum.cols);
  RowBuffer band;
  for (const Slot slot : readers) {
    for (const MatrixView& matrix : weights.stack(slot)) {
      for (int64_t first = 0; first < matrix.rows; first += kBandRows) {
        backend.decode(matrix, first, band.resize(std::min(kBandRows, matrix.rows - first), matrix.cols));
        scale_columns(band, weights.values(norm.gain()));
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

void add_routers(const Weights& weights, double share, Rows sum, Backend& backend) {
  for (const Branch& branch : weights.layer().branches) {
    const MixtureOfExperts* mixture = branch.block->as_mixture();
    if (mixture != nullptr) add_readers(weights, branch.norm, std::array{mixture->router()}, share, sum, backend);
  }
}

}  // namespace

RowBuffer embedding_sensitivity(const ModelFiles& source, Backend& backend) {
  // Beside 1 for every direction. Later layers see less and less of the embedded row itself.
  constexpr double kReaderShare = 30, kGateShare = 0.3, kMixerDecay = 0.1, kRouterDecay = 0.25;
  RowBuffer sum = identity_matrix(source.config().hidden);
  for (int layer = 0; layer < std::min(kLayersAhead, source.config().layer_count()); ++layer) {
    const Weights weights(source, layer);
    const double mixer_share = std::pow(kMixerDecay, layer);
    for (const Branch& branch : weights.layer().branches) {
      if (!branch.block->mixes_tokens()) continue;
      std::vector<Slot> projections, gates;
      for (const Slot slot : branch.block->readers()) {
        (weights.layer().tensors[slot].tensor_class == TensorClass::kUnquantized ? gates : projections).push_back(slot);
      }
      add_readers(weights, branch.norm, projections, kReaderShare * mixer_share, sum, backend);
      add_readers(weights, branch.norm, gates, kGateShare * mixer_share, sum, backend);
    }
    add_routers(weights, kReaderShare * std::pow(kRouterDecay, layer), sum, backend);
  }
  return sum;
}

std::optional<HessianFactor> router_sensitivity(const ModelFiles& source, int first_layer, Backend& backend) {
  const ModelConfig& config = source.config();
  constexpr double kRouterShare = 0.7, kDecay = 0.5;
  // Nothing makes up for the block that is rounded last, so there must be many; but large ones are faster.
  constexpr int kLeastBlocks = 12;
  int block = 128;
  while (block > 16 && (config.hidden % block != 0 || config.hidden / block < kLeastBlocks)) block /= 2;
  if (config.experts == 0 || first_layer >= config.layer_count() || config.hidden % block != 0) return std::nullopt;
  RowBuffer sum = identity_matrix(config.hidden);
  for (int layer = first_layer; layer < std::min(first_layer + kLayersAhead, config.layer_count()); ++layer) {
    add_routers(Weights(source, layer), kRouterShare * std::pow(kDecay, layer - first_layer), sum, backend);
  }
  return HessianFactor(sum, block, backend);
}

}  // namespace bitsmith
