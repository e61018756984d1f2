#include "model/weights.h"

namespace bitsmith {

Weights::Weights(const ModelFiles& files, int layer) : files_(&files), layer_(layer) {
  for (const TensorInfo& tensor : files.tensors()) {
    if (tensor.layer != layer) continue;
    if (is_matrix(tensor.role)) {
      replace(tensor.role, files.matrices(tensor));
    } else {
      replace_values(tensor.role, files.values(tensor));
    }
  }
  if (layer == kOutsideLayers && !has(Role::kHead)) replace(Role::kHead, {matrix(Role::kEmbedding)});
}

void Weights::replace_values(Role role, std::vector<float> values) {
  if (role == Role::kDeltaConv) {
    const size_t width = config().conv_width, channels = values.size() / width;
    conv_taps_.resize(values.size());
    for (size_t i = 0; i < values.size(); ++i) conv_taps_[i % width * channels + i / width] = values[i];
  }
  values_[index(role)] = std::move(values);
}

// Releasing this layer's ranges alone would leave the pages that were mapped around them.
void Weights::release() const { files_->release(); }

Model::Model(const fs::path& folder) : files(folder), ends(files, kOutsideLayers) {
  layers.reserve(config().layers.size());
  for (int layer = 0; layer < config().layer_count(); ++layer) layers.emplace_back(files, layer);
}

int64_t Model::decode_bytes() const {
  int64_t bytes = ends.matrix(Role::kHead).bytes() + ends.matrix(Role::kEmbedding).slice_rows(0, 1).bytes();
  for (const TensorInfo& tensor : files.tensors()) {
    if (tensor.layer == kOutsideLayers || !is_matrix(tensor.role)) continue;
    const int64_t used = tensor.tensor_class == TensorClass::kRoutedExperts ? config().top_k : 1;
    bytes += used * layers[tensor.layer].matrix(tensor.role).bytes();
  }
  return bytes;
}

}  // namespace bitsmith
