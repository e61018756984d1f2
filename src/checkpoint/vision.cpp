#include "checkpoint/vision.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/layouts.h"
#include "format/shard_set.h"

namespace bitsmith {

namespace {

constexpr std::string_view kSourceTower = "model.visual.", kMlxTower = "vision_tower.";

std::vector<const StoredTensor*> tower_tensors(const ModelFiles& source) {
  std::vector<const StoredTensor*> tensors;
  for (const Shard& shard : source.shards().shards()) {
    for (const StoredTensor& tensor : shard.tensors) {
      if (is_vision_tensor(tensor.name)) tensors.push_back(&tensor);
    }
  }
  std::ranges::sort(tensors, {}, &StoredTensor::name);
  return tensors;
}

// MLX wants the patch convolution's input channels last: [out, in, t, h, w] becomes [out, t, h, w, in].
bool has_channels_first(const StoredTensor& tensor) {
  return tensor.name.starts_with(kSourceTower) && tensor.name.ends_with("patch_embed.proj.weight") &&
         tensor.shape.size() == 5 && tensor.elements() > 0;
}

TensorLayout tower_layout(const StoredTensor& tensor, DType type) {
  TensorLayout layout{tensor.name, type, tensor.shape};
  if (tensor.name.starts_with(kSourceTower)) layout.name.replace(0, kSourceTower.size(), kMlxTower);
  if (has_channels_first(tensor)) std::rotate(layout.shape.begin() + 1, layout.shape.begin() + 2, layout.shape.end());
  return layout;
}

std::vector<float> with_channels_last(const std::vector<float>& values, const Shape& shape) {
  const int64_t channels = shape[1], places = shape[2] * shape[3] * shape[4];
  std::vector<float> moved(values.size());
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const int64_t filter = i / (channels * places), channel = i / places % channels;
    moved[(filter * places + i % places) * channels + channel] = values[i];
  }
  return moved;
}

}  // namespace

bool is_vision_tensor(std::string_view stored_name) {
  return stored_name.starts_with(kSourceTower) || stored_name.starts_with(kMlxTower);
}

std::vector<TensorLayout> vision_layout(const ModelFiles& source, DType type) {
  std::vector<TensorLayout> layout;
  for (const StoredTensor* tensor : tower_tensors(source)) {
    if (tensor->type != DType::kBf16 && tensor->type != DType::kF16 && tensor->type != DType::kF32) {
      fail(ErrorKind::kInput, "--keep-vision: tensor {} has type {}; use a source whose tower is BF16, F16 or F32",
           tensor->name, tensor->type_name);
    }
    layout.push_back(tower_layout(*tensor, type));
  }
  if (layout.empty() || !source.config_json().contains("vision_config")) {
    fail(ErrorKind::kInput, "--keep-vision: {} has no vision tower; leave the flag out", source.folder().string());
  }
  return layout;
}

void write_vision_tower(const ModelFiles& source, DType type, const ShardWriter& shards) {
  for (const StoredTensor* tensor : tower_tensors(source)) {
    std::vector<float> values(tensor->elements());
    if (values.empty()) continue;
    decode_floats(tensor->type, tensor->data.data(), values);
    release_mapped(tensor->data);
    if (has_channels_first(*tensor)) values = with_channels_last(values, tensor->shape);
    if (!write_dense_rows(shards, tower_layout(*tensor, type).name, 0, {values.data(), 1, std::ssize(values)}, type)) {
      refuse_non_finite(tensor->name, type);
    }
  }
}

}  // namespace bitsmith
