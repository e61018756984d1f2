#include "checkpoint/vision.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/layouts.h"
#include "format/shard_set.h"
#include "model/tensor_locator.h"

namespace bitsmith {

namespace {

std::vector<const StoredTensor*> tower_tensors(const ModelFiles& source) {
  std::vector<const StoredTensor*> tensors;
  for (const Shard& shard : source.shards().shards()) {
    for (const StoredTensor& tensor : shard.tensors) {
      if (!source.config().vision_name(tensor.name) || is_companion(source.shards(), tensor.name)) continue;
      // An adapter's merged matrix stands beside the codes that it replaces.
      if (!holds_packed_codes(tensor) || find_weight(source.shards(), unpacked_name(tensor)) == &tensor)
        tensors.push_back(&tensor);
    }
  }
  std::ranges::sort(tensors, {}, &StoredTensor::name);
  return tensors;
}

// MLX wants the patch convolution's input channels last: [out, in, h, w] becomes [out, h, w, in], and so with time.
bool has_channels_first(const ModelFiles& source, const TensorLayout& tensor) {
  const std::string& ending = source.config().vision->patch_convolution;
  if (ending.empty() || !tensor.name.ends_with(ending) || tensor.shape.size() < 4 || tensor.elements() == 0)
    return false;
  const ConfigFields tower = ConfigFields(source.config_json(), "config.json").object("vision_config");
  return tensor.shape.back() != tower.size("in_channels", kMaxHidden, tower.size("num_channels", kMaxHidden, 3));
}

TensorLayout tower_layout(const ModelFiles& source, const TensorLayout& tensor, DType type) {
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

bool has_vision_tower(const ModelFiles& source) {
  return source.config_json().value("vision_config", Json()).is_object() && !tower_tensors(source).empty();
}

std::vector<TensorLayout> vision_layout(const ModelFiles& source, DType type) {
  std::vector<TensorLayout> layout;
  TensorLocator locator(source.folder(), source.shards(), source.config_json());
  for (const StoredTensor* tensor : tower_tensors(source)) {
    if (!is_float(tensor->type) && !holds_packed_codes(*tensor) &&
        (tensor->type != DType::kFp8 || tensor->shape.size() != 2 || tensor->elements() == 0)) {
      fail(ErrorKind::kInput,
           "the vision tower's tensor {} has type {}; use the model that this one was made from, or pass "
           "--text-only",
           tensor->name, tensor->type_name);
    }
    layout.push_back(tower_layout(source, locator.unpacked(*tensor), type));
  }
  if (!has_vision_tower(source)) {
    fail(ErrorKind::kInput, "--keep-vision: {} has no vision tower; leave the flag out", source.folder().string());
  }
  return layout;
}

void write_vision_tower(const ModelFiles& source, DType type, const ShardWriter& shards) {
  TensorLocator locator(source.folder(), source.shards(), source.config_json());
  for (const StoredTensor* tensor : tower_tensors(source)) {
    const TensorLayout plain = locator.unpacked(*tensor);
    const std::string name = tower_layout(source, plain, type).name;
    if (write_if_open_bound(*tensor, name, type, shards)) continue;
    std::vector<float> values(plain.elements());
    if (values.empty()) continue;
    if (is_float(tensor->type)) {
      decode_floats(tensor->type, tensor->data.data(), values);
    } else {
      decode_rows(locator.take_matrices(plain.name, plain.shape).front(), 0,
                  {values.data(), plain.shape[0], plain.shape[1]});
    }
    release_mapped(tensor->data);
    if (has_channels_first(source, *tensor)) values = with_channels_last(values, tensor->shape);
    if (!write_dense_rows(shards, name, 0, {values.data(), 1, std::ssize(values)}, type)) {
      refuse_non_finite(tensor->name, type);
    }
  }
}

}  // namespace bitsmith
