#include "format/dtype.h"

#include <cstring>

#include "base/error.h"
#include "base/scalar.h"

namespace bitsmith {

int dtype_bytes(DType type) {
  constexpr int kBytes[] = {4, 2, 2, 1, 4, 1, 4, 1, 8, 1};
  return kBytes[static_cast<int>(type)];
}

std::string_view dtype_name(DType type) {
  constexpr std::string_view kNames[] = {"F32", "F16", "BF16", "F8_E4M3", "U32",
                                         "U8",  "I32", "I8",   "I64",     "an unsupported type"};
  return kNames[static_cast<int>(type)];
}

DType dtype_named(std::string_view name) {
  int index = 0;
  while (static_cast<DType>(index) != DType::kOther && dtype_name(static_cast<DType>(index)) != name) ++index;
  return static_cast<DType>(index);
}

void decode_floats(DType type, const uint8_t* from, std::span<float> to) {
  if (type == DType::kBf16) {
    for (size_t i = 0; i < to.size(); ++i) to[i] = bf16_to_float(load_unaligned<uint16_t>(from + 2 * i));
  } else if (type == DType::kF16) {
    for (size_t i = 0; i < to.size(); ++i) to[i] = f16_to_float(load_unaligned<uint16_t>(from + 2 * i));
  } else {
    BITSMITH_CHECK(type == DType::kF32);
    if (!to.empty()) std::memcpy(to.data(), from, to.size_bytes());
  }
}

void encode_floats(DType type, std::span<const float> from, uint8_t* to) {
  if (type == DType::kF32) {
    if (!from.empty()) std::memcpy(to, from.data(), from.size_bytes());
    return;
  }
  const auto encode = [from, to](auto to_bits) {
    for (size_t i = 0; i < from.size(); ++i) {
      const uint16_t bits = to_bits(from[i]);
      std::memcpy(to + 2 * i, &bits, sizeof(bits));
    }
  };
  // A loop for each type, so that the compiler can vectorize it.
  if (type == DType::kBf16) return encode([](float value) { return float_to_bf16(value); });
  BITSMITH_CHECK(type == DType::kF16);
  encode([](float value) { return float_to_f16(value); });
}

}  // namespace bitsmith
