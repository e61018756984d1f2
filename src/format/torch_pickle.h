#pragma once

#include <string_view>
#include <vector>

#include "format/safetensors.h"

namespace bitsmith {

inline constexpr int64_t kMaxPickleBytes = 100'000'000;

// A view into one of the archive's blocks of values. The offset and the strides count values.
struct PickledTensor : TensorLayout {
  std::string type_name;
  int value_bytes = 0;
  std::string storage;
  int64_t offset = 0;
  Shape strides;
};

// Reads the data.pkl of a state dict that torch.save wrote. A pickle is a program; this knows its steps for building
// tensors and dictionaries, runs nothing, and refuses all else by name. `name` is for errors.
std::vector<PickledTensor> parse_torch_pickle(std::string_view pickle, std::string_view name);

}  // namespace bitsmith
