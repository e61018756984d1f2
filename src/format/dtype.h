#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace bitsmith {

// The safetensors element types that models use. The rest are kOther: listed, never read.
enum class DType { kF32, kF16, kBf16, kFp8, kU32, kU8, kI32, kI8, kI64, kOther };

constexpr bool is_float(DType type) { return type == DType::kF32 || type == DType::kF16 || type == DType::kBf16; }

int dtype_bytes(DType type);
// As in a safetensors header: "BF16".
std::string_view dtype_name(DType type);
// kOther for any other name.
DType dtype_named(std::string_view name);

// For F32, F16 and BF16. The stored side may be unaligned; narrowing rounds to nearest even.
void decode_floats(DType type, const uint8_t* from, std::span<float> to);
void encode_floats(DType type, std::span<const float> from, uint8_t* to);

}  // namespace bitsmith
