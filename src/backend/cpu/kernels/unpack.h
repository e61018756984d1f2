#pragma once

#include "backend/cpu/kernels/quads.h"

// Packed affine codes to bytes, for kQuads rows at once. A piece is 16 codes of a row and becomes one quad.
namespace bitsmith::BITSMITH_ISA {

using VecWords = uint16_t __attribute__((vector_size(4 * kLanes)));

// Where the quad that holds a piece begins, among `total` packed bytes. No load may pass their end.
constexpr int window_start(int piece, int piece_bytes, [[maybe_unused]] int total) {
#if defined(__AVX512F__)
  return piece * piece_bytes / 4 * 4;
#else
  const int last = total - (total < 16 ? 8 : 16);
  return piece * piece_bytes < last ? piece * piece_bytes : last;
#endif
}

// Quad r of windows[p] holds piece p of row r, from its window_start on.
#if defined(__AVX512F__)
template <int kPieceBytes>
struct WindowWords {
  alignas(64) int32_t of_pieces[2][16];  // two pieces of one row, then the same two of the next

  constexpr WindowWords() : of_pieces() {
    for (int i = 0; i < 32; ++i) {
      of_pieces[i / 16][i % 16] = window_start(i / 16 * 2 + i / 4 % 2, kPieceBytes, 0) / 4 + i % 4 + i / 8 % 2 * 16;
    }
  }
};

template <int kPieceBytes, int kPieces>
BITSMITH_INLINE void gather_pieces(const uint8_t* const* rows, int64_t offset, VecI (&windows)[kPieces]) {
  static constexpr WindowWords<kPieceBytes> kWords;
  constexpr int kBytes = kPieceBytes * kPieces;
  if constexpr (kPieceBytes == 16 && kPieces == 2) {
    const auto two_rows = [&](int r) BITSMITH_INLINE_LAMBDA {
      return _mm512_inserti64x4(_mm512_castsi256_si512(load<__m256i>(rows[r] + offset)),
                                load<__m256i>(rows[r + 1] + offset), 1);
    };
    const __m512i low = two_rows(0), high = two_rows(2);
    windows[0] = (VecI)_mm512_shuffle_i32x4(low, high, 0x88);
    windows[1] = (VecI)_mm512_shuffle_i32x4(low, high, 0xDD);
    return;
  }
  __m512i packed[kQuads];
  BITSMITH_UNROLL
  for (int r = 0; r < kQuads; ++r) {
    packed[r] = kBytes == 32
                    ? _mm512_castsi256_si512(load<__m256i>(rows[r] + offset))
                    : _mm512_maskz_loadu_epi32(static_cast<__mmask16>((1 << kBytes / 4) - 1), rows[r] + offset);
  }
  BITSMITH_UNROLL
  for (int p = 0; p < kPieces; p += 2) {
    const auto words = load<__m512i>(kWords.of_pieces[p / 2]);
    const __m512i low = _mm512_permutex2var_epi32(packed[0], words, packed[1]);
    const __m512i high = _mm512_permutex2var_epi32(packed[2], words, packed[3]);
    windows[p] = (VecI)_mm512_shuffle_i32x4(low, high, 0x88);
    if constexpr (kPieces > 1) windows[p + 1] = (VecI)_mm512_shuffle_i32x4(low, high, 0xDD);
  }
}
#else
template <int kPieceBytes, int kPieces>
BITSMITH_INLINE void gather_pieces(const uint8_t* const* rows, int64_t offset, VecI (&windows)[kPieces]) {
  using Quad = int64_t __attribute__((vector_size(16)));
  constexpr int kBytes = kPieceBytes * kPieces;
  BITSMITH_UNROLL
  for (int p = 0; p < kPieces; ++p) {
    const int64_t start = offset + window_start(p, kPieceBytes, kBytes);
    Quad quads[kQuads];
    BITSMITH_UNROLL
    for (int r = 0; r < kQuads; ++r)
      quads[r] = kBytes < 16 ? Quad{load<int64_t>(rows[r] + start), 0} : load<Quad>(rows[r] + start);
#if defined(__AVX2__)
    windows[p] = (VecI)_mm256_set_m128i((__m128i)quads[1], (__m128i)quads[0]);
#else
    windows[p] = (VecI)quads[0];
#endif
  }
}
#endif

// AVX2 cannot shift 16-bit lanes each by its own count. Products stand in, and can only make two neighbours trade
// places.
#if defined(__AVX2__) && !defined(__AVX512F__)
inline constexpr bool kSwapsPairs = true;
#else
inline constexpr bool kSwapsPairs = false;
#endif

BITSMITH_INLINE VecWords swap_pairs(VecWords pairs) { return pairs << 8 | pairs >> 8; }

// Two neighbouring codes always fit in the 16 bits that start at their first byte. For each such pair: which two bytes
// of its window to fetch, how many bits precede it, the factor that moves its first code to the high byte, and the one
// whose product's upper half starts with its second.
template <int kBits, int kPieces>
struct PairPlaces {
  alignas(64) uint8_t bytes[kPieces][4 * kLanes];
  alignas(64) uint16_t shifts[2 * kLanes], first_up[2 * kLanes], second_down[2 * kLanes];

  constexpr PairPlaces() : bytes(), shifts(), first_up(), second_down() {
    for (int pair = 0; pair < 2 * kLanes; ++pair) {
      const int bit = pair % 8 * 2 * kBits;
      shifts[pair] = static_cast<uint16_t>(bit % 8);
      first_up[pair] = static_cast<uint16_t>(1 << (8 - bit % 8));
      second_down[pair] = static_cast<uint16_t>(1 << (16 - kBits - bit % 8));
      for (int p = 0; p < kPieces; ++p) {
        const int first = 2 * kBits * p - window_start(p, 2 * kBits, 2 * kBits * kPieces) + bit / 8;
        bytes[p][2 * pair] = static_cast<uint8_t>(first);
        bytes[p][2 * pair + 1] = static_cast<uint8_t>(first < 15 ? first + 1 : first);
      }
    }
  }
};

template <int kBits, int kPieces>
BITSMITH_INLINE VecI spread_codes(VecI window, int piece) {
  static constexpr PairPlaces<kBits, kPieces> kPlaces;
  const uint8_t* places = kPlaces.bytes[piece];
#if defined(__AVX512F__)
  const auto pairs = (VecWords)_mm512_shuffle_epi8((__m512i)window, load<__m512i>(places));
  const VecWords low = pairs >> load<VecWords>(kPlaces.shifts);
  constexpr uint16_t kMask = (1 << kBits) - 1;
  return (VecI)_mm512_ternarylogic_epi32((__m512i)low, _mm512_set1_epi16(kMask),
                                         (__m512i)(low << (8 - kBits) & static_cast<uint16_t>(kMask << 8)), 0xEA);
#elif defined(__AVX2__)
  const __m256i pairs = _mm256_shuffle_epi8((__m256i)window, load<__m256i>(places));
  const __m256i low = _mm256_mulhi_epu16(pairs, load<__m256i>(kPlaces.second_down)),
                high = _mm256_mullo_epi16(pairs, load<__m256i>(kPlaces.first_up));
  return (VecI)_mm256_blendv_epi8(low, high, _mm256_set1_epi16(-256)) & 0x01010101 * ((1 << kBits) - 1);
#elif defined(__ARM_FEATURE_DOTPROD)
  // A negative count shifts to the right.
  const auto pairs = (uint16x8_t)vqtbl1q_u8((uint8x16_t)window, load<uint8x16_t>(places));
  const auto shifts = load<int16x8_t>(kPlaces.shifts);
  const uint16x8_t joined = vsliq_n_u16(vshlq_u16(pairs, -shifts), vshlq_u16(pairs, -kBits - shifts), 8);
  return (VecI)joined & 0x01010101 * ((1 << kBits) - 1);
#else
  VecWords pairs;
  uint8_t bytes[17] = {};
  store(bytes, window);
  BITSMITH_UNROLL
  for (int i = 0; i < 8; ++i) pairs[i] = load<uint16_t>(bytes + places[2 * i]) >> kPlaces.shifts[i];
  constexpr uint16_t kMask = (1 << kBits) - 1;
  return (VecI)((pairs & kMask) | (pairs << (8 - kBits) & static_cast<uint16_t>(kMask << 8)));
#endif
}

// From the even and the odd codes of 32 to the first and the second 16.
BITSMITH_INLINE void interleave_pieces(VecI& first, VecI& second) {
  const VecI even = first, odd = second;
#if defined(__AVX512F__)
  first = (VecI)_mm512_unpacklo_epi8((__m512i)even, (__m512i)odd);
  second = (VecI)_mm512_unpackhi_epi8((__m512i)even, (__m512i)odd);
#elif defined(__AVX2__)
  first = (VecI)_mm256_unpacklo_epi8((__m256i)even, (__m256i)odd);
  second = (VecI)_mm256_unpackhi_epi8((__m256i)even, (__m256i)odd);
#else
  using VecBytes = uint8_t __attribute__((vector_size(16)));
  const auto a = (VecBytes)even, b = (VecBytes)odd;
  first = (VecI)__builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  second = (VecI)__builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
#endif
}

// Each byte, an E2M1 code, becomes 2 · value + 12.
BITSMITH_INLINE VecI look_up_e2m1(VecI codes) {
  static constexpr uint8_t kTable[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
#if defined(__AVX512F__)
  return (VecI)_mm512_shuffle_epi8((__m512i)broadcast_quad(kTable), (__m512i)codes);
#elif defined(__AVX2__)
  return (VecI)_mm256_shuffle_epi8((__m256i)broadcast_quad(kTable), (__m256i)codes);
#elif defined(__ARM_FEATURE_DOTPROD)
  return (VecI)vqtbl1q_u8(load<uint8x16_t>(kTable), (uint8x16_t)codes);
#else
  uint8_t bytes[16];
  store(bytes, codes);
  for (uint8_t& byte : bytes) byte = kTable[byte];
  return load<VecI>(bytes);
#endif
}

// What a code takes in the file.
constexpr int stored_bits(int bits) { return bits == kE2m1Codes ? 4 : bits; }

// Two or four pieces of each row, starting `offset` bytes into it. It reads no byte outside them.
// Codes come in their width's CodeOrder.
template <int kBits, int kPieces>
BITSMITH_INLINE void unpack(const uint8_t* const* rows, int64_t offset, VecI (&pieces)[kPieces]) {
  if constexpr (kBits == kE2m1Codes) {
    unpack<4>(rows, offset, pieces);
    BITSMITH_UNROLL
    for (VecI& piece : pieces) piece = look_up_e2m1(piece);
  } else if constexpr (kBits == 4) {
    VecI doubles[kPieces / 2];
    gather_pieces<16>(rows, offset, doubles);
    BITSMITH_UNROLL
    for (int p = 0; p < kPieces; p += 2) {
      pieces[p] = doubles[p / 2] & 0x0F0F0F0F;
      pieces[p + 1] = (VecI)((VecU)doubles[p / 2] >> 4) & 0x0F0F0F0F;
    }
  } else {
    gather_pieces<2 * kBits>(rows, offset, pieces);
    if constexpr (kBits < 8) {
      BITSMITH_UNROLL
      for (int p = 0; p < kPieces; ++p) pieces[p] = spread_codes<kBits, kPieces>(pieces[p], p);
    }
  }
}

#if defined(__AVX512VNNI__)
// AVX-512 VBMI, an extra with its own check, unpacks the odd widths in 4 steps a vector instead of 7.
inline bool has_byte_permutes() { return __builtin_cpu_supports("avx512vbmi"); }

template <int kBits>
struct BytePlaces {
  alignas(64) uint8_t of_pieces[2][64];  // as WindowWords, with eight codes at the start of each 64 bits
  alignas(64) uint8_t bit_offsets[64];

  constexpr BytePlaces() : of_pieces(), bit_offsets() {
    for (int i = 0; i < 128; ++i) {
      of_pieces[i / 64][i % 64] = static_cast<uint8_t>((i / 64 * 4 + i / 8 % 4) * kBits + i % 8 + i / 32 % 2 * 64);
      bit_offsets[i % 64] = static_cast<uint8_t>(i % 8 * kBits);
    }
  }
};

// As unpack. The two instructions are written out, so that the compiler uses the extra nowhere else.
template <int kBits>
BITSMITH_INLINE void unpack_by_bytes(const uint8_t* const* rows, int64_t offset, VecI (&pieces)[4]) {
  static constexpr BytePlaces<kBits> kPlaces;
  const auto pair = [&](int row, int half) BITSMITH_INLINE_LAMBDA {
    constexpr auto kWords = static_cast<__mmask16>((1 << 2 * kBits) - 1);
    __m512i bytes = _mm512_maskz_loadu_epi32(kWords, rows[row] + offset);
    asm("vpermt2b %2, %1, %0"
        : "+v"(bytes)
        : "v"(load<__m512i>(kPlaces.of_pieces[half])), "v"(_mm512_maskz_loadu_epi32(kWords, rows[row + 1] + offset)));
    return bytes;
  };
  const auto spread = [](__m512i bytes) BITSMITH_INLINE_LAMBDA {
    asm("vpmultishiftqb %0, %1, %0" : "+v"(bytes) : "v"(load<__m512i>(kPlaces.bit_offsets)));
    return (VecI)(bytes & _mm512_set1_epi8((1 << kBits) - 1));
  };
  BITSMITH_UNROLL
  for (int half = 0; half < 2; ++half) {
    const __m512i low = pair(0, half), high = pair(2, half);
    pieces[2 * half] = spread(_mm512_shuffle_i32x4(low, high, 0x88));
    pieces[2 * half + 1] = spread(_mm512_shuffle_i32x4(low, high, 0xDD));
  }
}
#endif

}  // namespace bitsmith::BITSMITH_ISA
