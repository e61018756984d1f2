#pragma once

#include <map>
#include <string_view>
#include <variant>
#include <vector>

#include "format/gguf_types.h"
#include "format/safetensors.h"

// One GGUF file: typed metadata, a list of tensors, then their data. All that is parsed points into the file.
namespace bitsmith {

inline constexpr int64_t kMaxGgufHeaderBytes = 256'000'000;
inline constexpr int64_t kMaxGgufEntries = 65'536;  // of metadata, and of tensors
inline constexpr int64_t kMaxGgufNameBytes = 1024;
inline constexpr int64_t kMaxGgufAlignment = 1 << 20;

struct GgufTensor {
  std::string_view name;
  const GgufType* type = nullptr;
  Shape shape;  // outermost first, as in safetensors
  Bytes data;
};

struct Gguf {
  // Arrays of numbers are checked but not kept.
  using Value = std::variant<std::monostate, double, std::string_view, std::vector<std::string_view>>;

  std::map<std::string_view, Value> metadata;
  std::vector<GgufTensor> tensors;

  // Null if the key is absent or holds something else.
  template <class T>
  const T* find(std::string_view key) const {
    const auto found = metadata.find(key);
    return found == metadata.end() ? nullptr : std::get_if<T>(&found->second);
  }
};

// Checks every count, offset and size against the whole file, and touches only its header. A tensor of a type that is
// not read is an error. `name` is for errors.
Gguf parse_gguf(Bytes file, std::string_view name);

}  // namespace bitsmith
