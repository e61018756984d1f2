#include "checkpoint/vision.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/layouts.h"
#include "format/shard_set.h"

namespace bitsmith {

namespace {

std::vector<const StoredTensor*> tower_tensors(const ModelFiles& source) {
  std::vector<const StoredTensor*> tensors;
  for (const Shard& shard : source.shards().shards()) {
    for (const StoredTensor& tensor : shard.tensors) {
      if (source.config().vision_name(tensor.name)) tensors.push_back(&tensor);
    }
  }
  std::ranges::sort(tensors, {}, &StoredTensor::name);
  return tensors;
}

// MLX wants the patch convolution's input channels last: [out, in, h, w] becomes [out, h, w, in], and so with time.
bool has_channels_first(const ModelFiles& source, const StoredTensor& tensor) {
  const std::string& ending = source.config().vision->patch_convolution;
  if (ending.empty() || !tensor.name.ends_with(ending) || tensor.shape.size() < 4 || tensor.elements() == 0)
    return false;
  const ConfigFields tower = ConfigFields(source.config_json(), "config.json").object("vision_config");
  return tensor.shape.back() != tower.size("in_channels", kMaxHidden, tower.size("num_channels", kMaxHidden, 3));
}

TensorLayout tower_layout(const ModelFiles& source, const StoredTensor& tensor, DType type) {
  TensorLayout layout{source.config().vision_name(tensor.name).value(), type, tensor.shape};
  if (has_channels_first(source, tensor))
    std::rotate(layout.shape.begin() + 1, layout.shape.begin() + 2, layout.shape.end());
  return layout;
}

std::vector<float> with_channels_last(const std::vector<float>& values, const Shape& shape) {
  const int64_t channels = shape[1], places = std::ssize(values) / (shape[0] * channels);
  std::vector<float> moved(values.size());
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const int64_t filter = i / (channels * places), channel = i / places % channels;
    moved[(filter * places + i % places) * channels + channel] = values[i];
  }
  return moved;
}

// A tower may clip its activations between stored numbers, which are infinite where it clips nothing.
bool write_if_open_bound(const StoredTensor& tensor, const std::string& name, DType type, const ShardWriter& shards) {
  float bound = 0;
  if (tensor.shape.empty()) decode_floats(tensor.type, tensor.data.data(), {&bound, 1});
  if (!std::isinf(bound)) return false;
  uint8_t bytes[sizeof(float)];
  encode_floats(type, {&bound, 1}, bytes);
  shards.write(name, 0, Bytes(bytes, dtype_bytes(type)));
  return true;
}

}  // namespace

std::vector<TensorLayout> vision_layout(const ModelFiles& source, DType type) {
  std::vector<TensorLayout> layout;
  for (const StoredTensor* tensor : tower_tensors(source)) {
    if (!is_float(tensor->type)) {
      fail(ErrorKind::kInput, "--keep-vision: tensor {} has type {}; use a source whose tower is BF16, F16 or F32",
           tensor->name, tensor->type_name);
    }
    layout.push_back(tower_layout(source, *tensor, type));
  }
  if (layout.empty() || !source.config_json().contains("vision_config")) {
    fail(ErrorKind::kInput, "--keep-vision: {} has no vision tower; leave the flag out", source.folder().string());
  }
  return layout;
}

void write_vision_tower(const ModelFiles& source, DType type, const ShardWriter& shards) {
  for (const StoredTensor* tensor : tower_tensors(source)) {
    const std::string name = tower_layout(source, *tensor, type).name;
    if (write_if_open_bound(*tensor, name, type, shards)) continue;
    std::vector<float> values(tensor->elements());
    if (values.empty()) continue;
    decode_floats(tensor->type, tensor->data.data(), values);
    release_mapped(tensor->data);
    if (has_channels_first(source, *tensor)) values = with_channels_last(values, tensor->shape);
    if (!write_dense_rows(shards, name, 0, {values.data(), 1, std::ssize(values)}, type)) {
      refuse_non_finite(tensor->name, type);
    }
  }
}

}  // namespace bitsmith
