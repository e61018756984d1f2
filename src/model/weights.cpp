#include "model/weights.h"

namespace bitsmith {

namespace {

std::vector<float> transposed(const std::vector<float>& values, int64_t rows, int64_t cols) {
  std::vector<float> result(values.size());
  for (int64_t i = 0; i < rows * cols; ++i) result[i % cols * rows + i / cols] = values[i];
  return result;
}

}  // namespace

Weights::Weights(const TensorSource& files, int index)
    : Tensors(files.config().layer(index).tensors.size()), files_(&files), layer_(&files.config().layer(index)) {
  for (const TensorInfo& tensor : layer_->tensors) {
    if (tensor.is_matrix()) {
      replace(tensor.slot, files.matrices(tensor));
      if (tensor.streamed) set_rounding(tensor.slot, files.rounding(tensor));
    } else if (tensor.kind == TensorKind::kConvolution) {
      replace_values(tensor.slot, transposed(files.values(tensor), tensor.rows, tensor.cols));
    } else {
      replace_values(tensor.slot, files.values(tensor));
    }
  }
}

Model::Model(const fs::path& folder) : files(folder), outer(files, kOutsideLayers) {
  layers.reserve(config().layers.size());
  for (int layer = 0; layer < config().layer_count(); ++layer) layers.emplace_back(files, layer);
}

int64_t Model::decode_bytes() const {
  int64_t bytes = 0;
  for (const TensorInfo& tensor : files.tensors()) bytes += config().decode_bytes(tensor, files.bytes(tensor));
  return bytes;
}

}  // namespace bitsmith
