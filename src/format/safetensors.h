#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/types.h"
#include "format/dtype.h"

// One safetensors file: a little-endian length, a JSON header, then the tensors end to end.
namespace bitsmith {

inline constexpr int64_t kMaxSafetensorsHeaderBytes = 100'000'000;

using Shape = std::vector<int64_t>;
// "[256, 2048]"
std::string format_shape(const Shape& shape);

struct TensorLayout {
  std::string name;
  DType type = DType::kF32;
  Shape shape;

  int64_t elements() const;
  int64_t bytes() const { return elements() * dtype_bytes(type); }
};

struct StoredTensor : TensorLayout {
  Bytes data;             // may be unaligned
  std::string type_name;  // as in the header, which says more than DType::kOther
};

struct Safetensors {
  std::vector<StoredTensor> tensors;  // in the order of their data
  std::map<std::string, std::string> metadata;
};

// Checks every offset and size against the whole file, and touches only its header. `name` is for errors.
Safetensors parse_safetensors(Bytes file, std::string_view name);

// The length and the header for tensors stored in this order, padded so that the data starts on a cache line.
std::string safetensors_header(std::span<const TensorLayout> tensors, std::string_view format);

}  // namespace bitsmith
