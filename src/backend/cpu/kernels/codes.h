#pragma once

#include "backend/cpu/kernels/floats.h"

// The two things that differ between instruction sets for affine weights: unpacking codes to bytes,
// and the dot product of bytes. A VecI holds kCodes of them, in the order of the file.
namespace bitsmith::BITSMITH_ISA {

inline constexpr int kCodes = 4 * kLanes;

// Two neighbouring codes always fit in the 16 bits that start at their first byte. For each such pair of a
// 128-bit lane: which two bytes to fetch, and how many bits precede the pair.
template <int kBits>
struct PairPlaces {
  alignas(64) uint8_t bytes[64];
  alignas(64) uint16_t shifts[32], factors[32], lane_words[32];

  // `lead` counts the bytes that precede the codes in odd lanes.
  constexpr explicit PairPlaces(int lead) : bytes(), shifts(), factors(), lane_words() {
    for (int pair = 0; pair < 32; ++pair) {
      const int lane = pair / 8, bit = pair % 8 * 2 * kBits, first = bit / 8 + lane % 2 * lead;
      bytes[2 * pair] = static_cast<uint8_t>(first);
      bytes[2 * pair + 1] = static_cast<uint8_t>(first < 15 ? first + 1 : first);
      shifts[pair] = static_cast<uint16_t>(bit % 8);
      factors[pair] = static_cast<uint16_t>(1 << (16 - 2 * kBits - bit % 8));
      lane_words[pair] = static_cast<uint16_t>(lane * kBits + pair % 8);
    }
  }
};

// unpack<kBits, kCount> reads exactly the bytes of kCount codes. Only AVX-512 has vectors of over 32 codes;
// asked for 32, it leaves the rest zero.
#if defined(__AVX512F__)

template <int kBits, int kCount = kCodes>
BITSMITH_INLINE VecI unpack(const uint8_t* from) {
  constexpr int kBytes = kCount * kBits / 8;
  constexpr auto kWords = static_cast<__mmask16>((1 << kBytes / 4) - 1);
  if constexpr (kBytes == 64) {
    return load<VecI>(from);
  } else if constexpr (kBits == 8) {
    return (VecI)_mm512_maskz_loadu_epi32(kWords, from);
  } else if constexpr (kBits == 4) {
    const __m512i pairs =
        _mm512_cvtepu8_epi16(kBytes == 32 ? load<__m256i>(from) : _mm256_zextsi128_si256(load<__m128i>(from)));
    return (VecI)_mm512_ternarylogic_epi32(pairs, _mm512_slli_epi16(pairs, 4), _mm512_set1_epi8(15), 0xA8);
  } else {
    static constexpr PairPlaces<kBits> kPlaces(0);
    constexpr int16_t kMask = (1 << kBits) - 1;
    const __m512i lanes =
        _mm512_permutexvar_epi16(load<__m512i>(kPlaces.lane_words), _mm512_maskz_loadu_epi32(kWords, from));
    const __m512i pairs =
        _mm512_srlv_epi16(_mm512_shuffle_epi8(lanes, load<__m512i>(kPlaces.bytes)), load<__m512i>(kPlaces.shifts));
    const __m512i second = _mm512_slli_epi16(pairs, 8 - kBits) & _mm512_set1_epi16(kMask << 8);
    return (VecI)_mm512_ternarylogic_epi32(pairs, _mm512_set1_epi16(kMask), second, 0xEA);
  }
}

#elif defined(__AVX2__)

template <int kBits, int kCount = kCodes>
BITSMITH_INLINE VecI unpack(const uint8_t* from) {
  if constexpr (kBits == 8) {
    return load<VecI>(from);
  } else if constexpr (kBits == 4) {
    const __m256i pairs = _mm256_cvtepu8_epi16(load<__m128i>(from));
    return (VecI)((pairs | _mm256_slli_epi16(pairs, 4)) & _mm256_set1_epi8(15));
  } else {
    // The upper lane is loaded so that it ends where the codes do.
    constexpr int kWindow = kBits > 4 ? 16 : 8;
    static constexpr PairPlaces<kBits> kPlaces(kWindow - 2 * kBits);
    constexpr int16_t kMask = (1 << kBits) - 1;
    const uint8_t* upper = from + 4 * kBits - kWindow;
    __m256i lanes;
    if constexpr (kWindow == 16) {
      lanes = _mm256_set_m128i(load<__m128i>(upper), load<__m128i>(from));
    } else {
      lanes =
          _mm256_blend_epi32(_mm256_set1_epi64x(load<int64_t>(from)), _mm256_set1_epi64x(load<int64_t>(upper)), 0xF0);
    }
    // With no shift by lane, a product moves each pair to the top of its word.
    const __m256i pairs =
        _mm256_mullo_epi16(_mm256_shuffle_epi8(lanes, load<__m256i>(kPlaces.bytes)), load<__m256i>(kPlaces.factors));
    return (VecI)((_mm256_srli_epi16(pairs, 16 - 2 * kBits) & _mm256_set1_epi16(kMask)) |
                  (_mm256_srli_epi16(pairs, 8 - kBits) & _mm256_set1_epi16(kMask << 8)));
  }
}

#elif defined(__ARM_FEATURE_DOTPROD)

template <int kBits, int kCount = kCodes>
BITSMITH_INLINE VecI unpack(const uint8_t* from) {
  if constexpr (kBits == 8) {
    return load<VecI>(from);
  } else if constexpr (kBits == 4) {
    const uint16x8_t pairs = vmovl_u8(vld1_u8(from));
    return (VecI)((pairs | pairs << 4) & 0x0F0F);
  } else {
    static constexpr PairPlaces<kBits> kPlaces(0);
    constexpr uint16_t kMask = (1 << kBits) - 1;
    uint64_t low = 0, high = 0;
    __builtin_memcpy(&low, from, kBits > 4 ? 8 : 2 * kBits);
    if constexpr (kBits > 4) __builtin_memcpy(&high, from + 8, 2 * kBits - 8);
    const uint8x16_t bytes = vqtbl1q_u8((uint8x16_t)uint64x2_t{low, high}, load<uint8x16_t>(kPlaces.bytes));
    const uint16x8_t pairs = vshlq_u16((uint16x8_t)bytes, -load<int16x8_t>(kPlaces.shifts));
    return (VecI)((pairs & kMask) | (pairs << (8 - kBits) & static_cast<uint16_t>(kMask << 8)));
  }
}

#else

template <int kBits, int kCount = kCodes>
BITSMITH_INLINE VecI unpack(const uint8_t* from) {
  uint64_t halves[2];
  BITSMITH_UNROLL
  for (int i = 0; i < 2; ++i) {
    uint64_t word = 0;
    __builtin_memcpy(&word, from + i * kBits, kBits);
    // Each round moves the upper half of every run of codes to its own place: fours, twos, then ones.
    constexpr uint64_t kFour = (1ULL << 4 * kBits) - 1, kTwo = ((1ULL << 2 * kBits) - 1) * 0x100000001,
                       kOne = ((1ULL << kBits) - 1) * 0x1000100010001;
    word = (word & kFour) | (word >> 4 * kBits) << 32;
    word = (word & kTwo) | (word >> 2 * kBits & kTwo) << 16;
    halves[i] = (word & kOne) | (word >> kBits & kOne) << 8;
  }
  return load<VecI>(halves);
}

#endif

// AVX2's byte product saturates on codes above 127, and Arm's takes signed bytes. There, 8-bit codes are centred
// by subtracting 128, and 128 scales are added to the bias.
#if (defined(__AVX2__) && !defined(__AVX512F__)) || defined(__ARM_FEATURE_DOTPROD)
constexpr bool is_centred(int bits) { return bits == 8; }
#else
constexpr bool is_centred(int) { return false; }
#endif

template <int kBits, int kCount = kCodes>
BITSMITH_INLINE VecI unpack_for_dot(const uint8_t* from) {
  const VecI codes = unpack<kBits, kCount>(from);
  return is_centred(kBits) ? (VecI)((VecU)codes ^ 0x80808080U) : codes;
}

// Adds to each lane of `sum` the products of its four codes and four activations.
template <bool kCentred>
BITSMITH_INLINE VecI dot(VecI sum, VecI codes, VecI z) {
#if defined(__AVX512F__)
  // GCC 12 copies the sum to another register around the intrinsic, which halves a tile's speed.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(z));
  return sum;
#elif defined(__AVX2__)
  const __m256i pairs =
      kCentred ? _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)codes), _mm256_sign_epi8((__m256i)z, (__m256i)codes))
               : _mm256_maddubs_epi16((__m256i)codes, (__m256i)z);
  return sum + (VecI)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#elif defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(sum, (int8x16_t)codes, (int8x16_t)z);
#else
  // A code times an activation fits in 16 bits.
  using Shorts = int16_t __attribute__((vector_size(16)));
  using Words = uint16_t __attribute__((vector_size(16)));
  const auto even = (VecU)((Shorts)((Words)codes & 255) * ((Shorts)((Words)z << 8) >> 8));
  const auto odd = (VecU)((Shorts)((Words)codes >> 8) * ((Shorts)z >> 8));
  return sum + ((VecI)even >> 16) + ((VecI)(even << 16) >> 16) + ((VecI)odd >> 16) + ((VecI)(odd << 16) >> 16);
#endif
}

// Two dots. On AVX2, codes of up to 6 bits leave room to add the 16-bit sums before widening them.
template <bool kCentred>
BITSMITH_INLINE VecI dot(VecI sum, VecI codes0, VecI z0, VecI codes1, VecI z1) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (!kCentred) {
    const __m256i pairs = _mm256_add_epi16(_mm256_maddubs_epi16((__m256i)codes0, (__m256i)z0),
                                           _mm256_maddubs_epi16((__m256i)codes1, (__m256i)z1));
    return sum + (VecI)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  }
#endif
  return dot<kCentred>(dot<kCentred>(sum, codes0, z0), codes1, z1);
}

struct GroupScales {
  VecF scales, biases;
};

// For kLanes groups of activations from `first_group` on. Lanes past the row's end hold the next row's, or zero.
BITSMITH_INLINE GroupScales load_group_scales(const KernelWeight& weight, int64_t row, int64_t first_group) {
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
  if (doubled) result = {zip_low(result.scales, result.scales), zip_low(result.biases, result.biases)};
  if (is_centred(weight.bits)) result.biases += 128.F * result.scales;
  return result;
}

// Calls body(Constant<bits>).
template <class Body>
BITSMITH_INLINE void with_bits(int bits, const Body& body) {
  switch (bits) {
    case 2: return body(Constant<2>{});
    case 3: return body(Constant<3>{});
    case 4: return body(Constant<4>{});
    case 5: return body(Constant<5>{});
    case 6: return body(Constant<6>{});
    default: return body(Constant<8>{});
  }
}

}  // namespace bitsmith::BITSMITH_ISA
