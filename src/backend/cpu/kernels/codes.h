#pragma once

#include "backend/cpu/kernels/dots.h"
#include "backend/cpu/kernels/floats.h"

// What the affine kernels share: the groups' scales, and the choice of a kernel by its bits.
namespace bitsmith::BITSMITH_ISA {

struct GroupScales {
  VecF scales, biases;
};

// MXFP4's scale bytes, 2^(byte − 127), for the codes of look_up_e2m1.
BITSMITH_INLINE GroupScales e2m1_scales(VecI bytes) {
  const VecF halves = (VecF)(bytes == 0 ? VecI{} + (1 << 22) : bytes << 23) * 0.5F;
  return {halves, -12.F * halves};
}

BITSMITH_INLINE GroupScales load_e2m1_scales(const KernelWeight& weight, int64_t row, int64_t first_group) {
  const int64_t offset = row * weight.scale_row_bytes + first_group, left = weight.scale_bytes - offset;
  if (__builtin_expect(left >= kLanes, 1)) return e2m1_scales(load_bytes(weight.scales + offset));
  uint8_t padded[kLanes] = {};
  for (int64_t i = 0; i < left; ++i) padded[i] = weight.scales[offset + i];
  return e2m1_scales(load_bytes(padded));
}

// For kLanes groups of activations from `first_group` on. Lanes past the row's end hold the next row's, or zero.
BITSMITH_INLINE GroupScales load_group_scales(const KernelWeight& weight, int64_t row, int64_t first_group) {
  if (weight.bits == kE2m1Codes) return load_e2m1_scales(weight, row, first_group);
  const bool doubled = weight.group == 128;
  const int64_t size = size_of(weight.scale_type);
  const int64_t offset = row * weight.scale_row_bytes + (doubled ? first_group / 2 : first_group) * size;
  const int64_t left = weight.scale_bytes - offset;
  GroupScales result;
  if (__builtin_expect(left >= kLanes * size, 1)) {
    result = {load_as(weight.scale_type, weight.scales + offset), load_as(weight.scale_type, weight.biases + offset)};
  } else {
    result = {load_short(weight.scale_type, weight.scales + offset, left),
              load_short(weight.scale_type, weight.biases + offset, left)};
  }
  if (doubled) result = {double_lanes(result.scales), double_lanes(result.biases)};
  if (is_centred(weight.bits)) result.biases += 128.F * result.scales;
  return result;
}

// Whether rows up to `last_row` can take load_usual_scales, which has none of load_group_scales' branches. Short rows
// would spend a third of their time there.
BITSMITH_INLINE bool has_usual_scales(const KernelWeight& weight, int64_t last_row, int64_t first_group) {
  return weight.scale_type == DType::kBf16 && weight.group != 128 && !is_centred(weight.bits) &&
         last_row * weight.scale_row_bytes + 2 * (first_group + kLanes) <= weight.scale_bytes;
}

BITSMITH_INLINE GroupScales load_usual_scales(const KernelWeight& weight, int64_t row, int64_t first_group) {
  const int64_t offset = row * weight.scale_row_bytes + 2 * first_group;
  return {load_as<DType::kBf16>(weight.scales + offset), load_as<DType::kBf16>(weight.biases + offset)};
}

// Calls body(Constant<bits>).
template <class Body>
BITSMITH_INLINE void with_bits(int bits, const Body& body) {
  switch (bits) {
    case kE2m1Codes: return body(Constant<kE2m1Codes>{});
    case 2: return body(Constant<2>{});
    case 3: return body(Constant<3>{});
    case 4: return body(Constant<4>{});
    case 5: return body(Constant<5>{});
    case 6: return body(Constant<6>{});
    default: return body(Constant<8>{});
  }
}

}  // namespace bitsmith::BITSMITH_ISA
