#include "calibrate/rounded_branch.h"

#include <algorithm>

namespace bitsmith {

std::vector<Quantized> quantize_stack(std::span<const MatrixView> matrices, AffineSpec spec, DType scale_type,
                                      Method method, Backend& backend, bool release) {
  constexpr int64_t kTileWeights = 1 << 17;
  const int64_t rows = matrices.front().rows, cols = matrices.front().cols;
  const int64_t tile_rows = round_up(ceil_div(kTileWeights, cols), 16);
  std::vector<Quantized> result(matrices.size());
  Team& team = backend.team();
  // A lone matrix is not worth sending.
  const bool shared = matrices.size() > 1;
  const int64_t first_own = shared ? team.rank() : 0, step = shared ? team.size() : 1;
  backend.pool().parallel_for(ceil_div(std::ssize(matrices) - first_own, step), [&](int64_t own, int) {
    const int64_t index = first_own + own * step;
    Quantized& out = result[index] = {AffineMatrix(rows, cols, spec, scale_type), {}};
    std::vector<ErrorSums> sums(ceil_div(rows, tile_rows));
    backend.pool().parallel_for(std::ssize(sums), [&](int64_t tile, int) {
      RowBuffer weights;
      const int64_t first = tile * tile_rows;
      backend.decode(matrices[index], first, weights.resize(std::min(tile_rows, rows - first), cols));
      const Quantized part = quantize_matrix(weights, spec, scale_type, method);
      out.matrix.set_rows(first, part.matrix);
      sums[tile] = part.sums;
    });
    for (const ErrorSums& part : sums) out.sums += part;
    if (release) release_mapped(matrices[index]);
  });
  if (shared) team.exchange(std::ssize(result), [&](int64_t index, Parcel& parcel) { result[index].carry(parcel); });
  return result;
}

std::vector<MatrixView> views_of(std::span<const Quantized> matrices) {
  std::vector<MatrixView> views;
  for (const Quantized& quantized : matrices) views.push_back(quantized.matrix.view());
  return views;
}

bool RoundedBranch::rounds(const TensorInfo& tensor) {
  return tensor.is_matrix() && tensor.tensor_class != TensorClass::kUnquantized && !tensor.copied && !tensor.streamed &&
         tensor.cols % kSpec.group == 0;
}

RoundedBranch::RoundedBranch(const Weights& layer, int branch, Activations activations, Backend& backend, Slot only)
    : weights_(layer) {
  if (activations != Activations::kInt8) return;
  for (const TensorInfo& tensor : layer.layer().tensors) {
    if (tensor.branch != branch || !rounds(tensor) || (only != kNoSlot && tensor.slot != only)) continue;
    rounded_.push_back(quantize_stack(layer.stack(tensor.slot), kSpec, DType::kF32, Method::kRtn, backend, true));
    weights_.replace(tensor.slot, views_of(rounded_.back()));
  }
}

RowRounding row_rounding(AffineSpec spec, DType scale_type, Method method) {
  return [=](Rows rows) { decode_rows(quantize_matrix(rows, spec, scale_type, method).matrix.view(), 0, rows); };
}

}  // namespace bitsmith
