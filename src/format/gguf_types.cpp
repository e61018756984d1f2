#include "format/gguf_types.h"

#include <algorithm>
#include <utility>

#include "base/scalar.h"

namespace bitsmith {

namespace {

// The 16 levels of IQ4_NL and IQ4_XS.
constexpr float kIq4Levels[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

float half_at(const uint8_t* bytes) { return f16_to_float(load_unaligned<uint16_t>(bytes)); }

// ggml spreads consecutive codes over kLanes bytes, fills those from the lowest bits up, then takes the next bytes.
template <int kBits, int kLanes, int kCount>
struct SpreadCodes {
  explicit SpreadCodes(const uint8_t* bytes) {
    for (int layer = 0; layer < kCount / kLanes; ++layer) {
      const uint8_t* from = bytes + layer / (8 / kBits) * kLanes;
      const int shift = layer % (8 / kBits) * kBits;
      for (int lane = 0; lane < kLanes; ++lane)
        codes[layer * kLanes + lane] = (from[lane] >> shift) & ((1 << kBits) - 1);
    }
  }
  int operator[](int index) const { return codes[index]; }

  uint8_t codes[kCount];
};

// weight = scale · code − minimum, for the `kSize` weights of a sub-block.
template <int kSize, class Code>
void fill_sub_block(float* weights, int sub_block, float scale, float minimum, const Code& code) {
  for (int i = sub_block * kSize; i < (sub_block + 1) * kSize; ++i) {
    weights[i] = scale * static_cast<float>(code(i)) - minimum;
  }
}

void decode_f32(const uint8_t* block, float* weights) { *weights = load_unaligned<float>(block); }
void decode_f16(const uint8_t* block, float* weights) { *weights = half_at(block); }
void decode_bf16(const uint8_t* block, float* weights) { *weights = bf16_to_float(load_unaligned<uint16_t>(block)); }

void decode_q8_0(const uint8_t* block, float* weights) {
  fill_sub_block<32>(weights, 0, half_at(block), 0, [&](int i) { return static_cast<int8_t>(block[2 + i]); });
}

// Q4_0 to Q5_1: a scale, an offset in the _1 types, the fifth bits if any, then the low four.
template <int kBits, bool kHasOffset>
void decode_legacy(const uint8_t* block, float* weights) {
  const uint8_t* rest = block + (kHasOffset ? 4 : 2);
  const uint32_t fifth = kBits == 5 ? load_unaligned<uint32_t>(rest) : 0;
  const SpreadCodes<4, 16, 32> low(rest + (kBits == 5 ? 4 : 0));
  const int zero = kHasOffset ? 0 : 1 << (kBits - 1);
  fill_sub_block<32>(weights, 0, half_at(block), kHasOffset ? -half_at(block + 2) : 0,
                     [&](int i) { return low[i] + static_cast<int>((fifth >> i) & 1) * 16 - zero; });
}

void decode_q2_k(const uint8_t* block, float* weights) {
  const SpreadCodes<2, 32, 256> codes(block + 16);
  const float scale = half_at(block + 80), minimum = half_at(block + 82);
  for (int s = 0; s < 16; ++s) {
    fill_sub_block<16>(weights, s, scale * static_cast<float>(block[s] & 15),
                       minimum * static_cast<float>(block[s] >> 4), [&](int i) { return codes[i]; });
  }
}

void decode_q3_k(const uint8_t* block, float* weights) {
  const SpreadCodes<1, 32, 256> high(block);
  const SpreadCodes<2, 32, 256> low(block + 32);
  const SpreadCodes<4, 8, 16> scales_low(block + 96);
  const SpreadCodes<2, 4, 16> scales_high(block + 104);
  const float scale = half_at(block + 108);
  for (int s = 0; s < 16; ++s) {
    fill_sub_block<16>(weights, s, scale * static_cast<float>(scales_low[s] + 16 * scales_high[s] - 32), 0,
                       [&](int i) { return low[i] + 4 * high[i] - 4; });
  }
}

// Q4_K and Q5_K have eight 6-bit scales in 12 bytes, with as many minima. The last four of each keep their top bits
// in the bytes of the first four.
template <class Code>
void fill_with_minima(const uint8_t* block, float* weights, const Code& code) {
  const auto six_bits = [packed = block + 4](int s, int shift) {
    const int own = packed[s % 4 + shift];
    return static_cast<float>(s < 4 ? own & 63 : ((packed[s + 4] >> shift) & 15) + 16 * (own >> 6));
  };
  const float scale = half_at(block), minimum = half_at(block + 2);
  for (int s = 0; s < 8; ++s) fill_sub_block<32>(weights, s, scale * six_bits(s, 0), minimum * six_bits(s, 4), code);
}

void decode_q4_k(const uint8_t* block, float* weights) {
  const SpreadCodes<4, 32, 256> codes(block + 16);
  fill_with_minima(block, weights, [&](int i) { return codes[i]; });
}

void decode_q5_k(const uint8_t* block, float* weights) {
  const SpreadCodes<1, 32, 256> high(block + 16);
  const SpreadCodes<4, 32, 256> low(block + 48);
  fill_with_minima(block, weights, [&](int i) { return low[i] + 16 * high[i]; });
}

void decode_q6_k(const uint8_t* block, float* weights) {
  const SpreadCodes<4, 64, 256> low(block);
  const SpreadCodes<2, 32, 256> high(block + 128);
  const float scale = half_at(block + 208);
  for (int s = 0; s < 16; ++s) {
    fill_sub_block<16>(weights, s, scale * static_cast<float>(static_cast<int8_t>(block[192 + s])), 0,
                       [&](int i) { return low[i] + 16 * high[i] - 32; });
  }
}

void decode_iq4_nl(const uint8_t* block, float* weights) {
  const SpreadCodes<4, 16, 32> codes(block + 2);
  fill_sub_block<32>(weights, 0, half_at(block), 0, [&](int i) { return kIq4Levels[codes[i]]; });
}

void decode_iq4_xs(const uint8_t* block, float* weights) {
  const SpreadCodes<2, 1, 8> scales_high(block + 2);
  const SpreadCodes<4, 1, 8> scales_low(block + 4);
  const SpreadCodes<4, 16, 256> codes(block + 8);
  const float scale = half_at(block);
  for (int s = 0; s < 8; ++s) {
    fill_sub_block<32>(weights, s, scale * static_cast<float>(scales_low[s] + 16 * scales_high[s] - 32), 0,
                       [&](int i) { return kIq4Levels[codes[i]]; });
  }
}

constexpr GgufType kGgufTypes[] = {
    {0, "F32", 1, 4, decode_f32},
    {1, "F16", 1, 2, decode_f16},
    {30, "BF16", 1, 2, decode_bf16},
    {2, "Q4_0", 32, 18, decode_legacy<4, false>},
    {3, "Q4_1", 32, 20, decode_legacy<4, true>},
    {6, "Q5_0", 32, 22, decode_legacy<5, false>},
    {7, "Q5_1", 32, 24, decode_legacy<5, true>},
    {8, "Q8_0", 32, 34, decode_q8_0},
    {10, "Q2_K", 256, 84, decode_q2_k},
    {11, "Q3_K", 256, 110, decode_q3_k},
    {12, "Q4_K", 256, 144, decode_q4_k},
    {13, "Q5_K", 256, 176, decode_q5_k},
    {14, "Q6_K", 256, 210, decode_q6_k},
    {20, "IQ4_NL", 32, 18, decode_iq4_nl},
    {23, "IQ4_XS", 256, 136, decode_iq4_xs},
};

constexpr std::pair<uint32_t, std::string_view> kUnreadGgufTypes[] = {
    {9, "Q8_1"},   {15, "Q8_K"},  {16, "IQ2_XXS"}, {17, "IQ2_XS"}, {18, "IQ3_XXS"}, {19, "IQ1_S"}, {21, "IQ3_S"},
    {22, "IQ2_S"}, {24, "I8"},    {25, "I16"},     {26, "I32"},    {27, "I64"},     {28, "F64"},   {29, "IQ1_M"},
    {34, "TQ1_0"}, {35, "TQ2_0"}, {39, "MXFP4"},   {40, "NVFP4"},  {41, "Q1_0"},    {42, "Q2_0"},  {43, "F8_E4M3"},
};

}  // namespace

void GgufType::decode(const uint8_t* blocks, std::span<float> weights) const {
  for (size_t first = 0; first < weights.size(); first += block_weights, blocks += block_bytes) {
    decode_block(blocks, &weights[first]);
  }
}

std::span<const GgufType> gguf_types() { return kGgufTypes; }

const GgufType* find_gguf_type(uint32_t id) {
  const GgufType* found = std::ranges::find(kGgufTypes, id, &GgufType::id);
  return found != std::end(kGgufTypes) ? found : nullptr;
}

std::string gguf_type_name(uint32_t id) {
  if (const GgufType* type = find_gguf_type(id)) return std::string(type->name);
  for (const auto& [other, name] : kUnreadGgufTypes) {
    if (other == id) return std::string(name);
  }
  return "number " + std::to_string(id);
}

}  // namespace bitsmith
