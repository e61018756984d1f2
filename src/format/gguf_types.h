#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace bitsmith {

// One of ggml's tensor types. A row is a run of blocks, each with its own scales.
struct GgufType {
  uint32_t id;
  std::string_view name;
  int block_weights, block_bytes;
  void (*decode_block)(const uint8_t* block, float* weights);

  int64_t bytes(int64_t weights) const { return weights / block_weights * block_bytes; }
  // `weights` has room for whole blocks.
  void decode(const uint8_t* blocks, std::span<float> weights) const;
};

// The types that are read.
std::span<const GgufType> gguf_types();
// Null if it is not one of those.
const GgufType* find_gguf_type(uint32_t id);
// Of any type: "IQ2_XS", or "number 137" if llama.cpp has no such type.
std::string gguf_type_name(uint32_t id);

}  // namespace bitsmith
