#include "synth/synth_weights.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/scalar.h"
#include "format/float_modes.h"

namespace bitsmith {

namespace {

// SplitMix64.
uint64_t next_random(uint64_t& state) {
  uint64_t bits = state += 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

// Normal values by look-up, four for each random word. They come in opposite pairs, so the mean is exactly 0.
const std::vector<float>& normal_table() {
  static const std::vector<float> table = [] {
    constexpr int kPairs = 1 << 15;
    std::vector<float> values;
    uint64_t state = 0;
    for (int i = 0; i < kPairs; ++i) {
      const double angle = 2 * std::numbers::pi * static_cast<double>(next_random(state) >> 11) * 0x1p-53;
      const auto value = static_cast<float>(std::sqrt(-2 * std::log((i + 0.5) / kPairs)) * std::cos(angle));
      values.insert(values.end(), {value, -value});
    }
    return values;
  }();
  return table;
}

// A seed must give the same weights in every release, so these roles keep their places. Any other has a hash.
uint64_t role_number(std::string_view role) {
  constexpr std::string_view kNumbered[] = {"embed_tokens",
                                            "lm_head",
                                            "self_attn.q_proj",
                                            "self_attn.k_proj",
                                            "self_attn.v_proj",
                                            "self_attn.o_proj",
                                            "linear_attn.in_proj_qkv",
                                            "linear_attn.in_proj_z",
                                            "linear_attn.in_proj_a",
                                            "linear_attn.in_proj_b",
                                            "linear_attn.out_proj",
                                            "mlp.gate_proj",
                                            "mlp.up_proj",
                                            "mlp.down_proj",
                                            "mlp.gate",
                                            "mlp.switch_mlp.gate_proj",
                                            "mlp.switch_mlp.up_proj",
                                            "mlp.switch_mlp.down_proj",
                                            "mlp.shared_expert.gate_proj",
                                            "mlp.shared_expert.up_proj",
                                            "mlp.shared_expert.down_proj",
                                            "mlp.shared_expert_gate",
                                            "norm.weight",
                                            "input_layernorm.weight",
                                            "post_attention_layernorm.weight",
                                            "self_attn.q_norm.weight",
                                            "self_attn.k_norm.weight",
                                            "self_attn.q_proj.bias",
                                            "self_attn.k_proj.bias",
                                            "self_attn.v_proj.bias",
                                            "self_attn.o_proj.bias",
                                            "linear_attn.conv1d.weight",
                                            "linear_attn.A_log",
                                            "linear_attn.dt_bias",
                                            "linear_attn.norm.weight",
                                            "mlp.gate_proj.bias",
                                            "mlp.up_proj.bias",
                                            "mlp.down_proj.bias"};
  if (const auto found = std::ranges::find(kNumbered, role); found != std::end(kNumbered)) return found - kNumbered;
  uint64_t hash = 0;
  for (const unsigned char letter : role) hash = next_random(hash) + letter;
  return hash;
}

// Rounds to nearest even. The magnitude is about 448 at most.
uint8_t float_to_fp8(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = (bits >> 24) & 0x80, magnitude = bits & 0x7FFFFFFF;
  // Adding 2^14 makes the float unit round at 2^-9, the subnormal step.
  if (magnitude < (121U << 23)) return sign | (std::bit_cast<uint32_t>(std::abs(value) + 0x1p14F) & 0xF);
  return sign | std::min((magnitude - (120U << 23) + 0x7FFFF + ((magnitude >> 20) & 1)) >> 20, 0x7EU);
}

}  // namespace

float SynthWeights::spread(const TensorInfo& tensor) const {
  const float embedding = 2 / std::sqrt(static_cast<float>(config_.hidden));
  // All layers together add a little more to the hidden state than the embedding gave it.
  const float update = 2 * embedding / std::sqrt(static_cast<float>(config_.layer_count()));
  const float unit = 1 / std::sqrt(static_cast<float>(tensor.cols));
  if (!tensor.is_matrix()) return tensor.writes ? update / 10 : tensor.spread;
  if (tensor.layer == kOutsideLayers && tensor.slot <= kHeadSlot) return embedding;
  return tensor.writes ? update * unit : unit;
}

uint64_t SynthWeights::stream(const TensorInfo& tensor, const Tile& tile) const {
  uint64_t state = seed_;
  for (const int64_t part : {static_cast<int64_t>(role_number(tensor.path())), int64_t{tensor.layer}, tile.index}) {
    state = next_random(state) + static_cast<uint64_t>(part);
  }
  return next_random(state);
}

void SynthWeights::draw(const TensorInfo& tensor, const Tile& tile, Rows out) const {
  const float* normal = normal_table().data();
  const float center = tensor.mean, scale = spread(tensor);
  uint64_t state = stream(tensor, tile), bits = 0;
  for (int64_t i = 0; i < out.rows * out.cols; ++i) {
    bits = i % 4 == 0 ? next_random(state) : bits >> 16;
    out.data[i] = bf16_to_float(float_to_bf16(center + scale * normal[bits & 0xFFFF]));
  }
  if (tensor.layer == kOutsideLayers && tensor.slot == kFinalNormSlot && config_.tied_embeddings) {
    // With gains of one sign, a tied head would predict each token to follow itself.
    for (int64_t i = 0; i < out.cols; i += 2) out.data[i] = -out.data[i];
  }
}

void SynthWeights::draw_matrix(const TensorInfo& tensor, int64_t expert, Rows out) const {
  const int64_t step = tile_rows(tensor);
  for (int64_t first = 0, index = expert * ceil_div(tensor.rows, step); first < tensor.rows; first += step, ++index) {
    const Tile tile{index, expert, first, std::min(step, tensor.rows - first)};
    draw(tensor, tile, out.slice_rows(first, tile.rows));
  }
}

Mxfp4Tile SynthWeights::draw_mxfp4(const TensorInfo& tensor, const Tile& tile) const {
  constexpr float kCodeSpread = 2.93F;  // of the sixteen values
  const int64_t count = tile.rows * tensor.cols;
  const auto exponent = static_cast<int>(std::floor(std::log2(spread(tensor) / kCodeSpread)));
  Mxfp4Tile drawn{std::vector<uint8_t>(count / 2), std::vector<uint8_t>(count / kMxfp4->group)};
  uint64_t state = stream(tensor, tile);
  for (size_t at = 0; at < drawn.codes.size(); at += 8) {
    const uint64_t bits = next_random(state);
    std::memcpy(&drawn.codes[at], &bits, 8);
  }
  for (uint8_t& scale : drawn.scales) scale = static_cast<uint8_t>(127 + exponent + (next_random(state) & 1));
  return drawn;
}

AffineMatrix SynthWeights::draw_codes(const TensorInfo& tensor, const Tile& tile, AffineSpec spec) const {
  AffineMatrix matrix(tile.rows, tensor.cols, spec, DType::kBf16);
  uint64_t state = stream(tensor, tile);
  const size_t size = matrix.codes.size();
  uint8_t* codes = matrix.codes.data();
  for (size_t at = 0; at < size; at += 8) {
    const uint64_t bits = next_random(state);
    std::memcpy(codes + std::min(at, size - 8), &bits, 8);
  }
  const auto levels = static_cast<float>(1 << spec.bits);
  const float step = spread(tensor) * std::sqrt(12 / (levels * levels - 1));
  for (size_t at = 0; at < matrix.scales.size(); at += 2) {
    // As in real files, about half the scales are negative.
    const uint64_t bits = next_random(state);
    const uint16_t scale =
        float_to_bf16(step * (0.75F + static_cast<float>(bits >> 56) / 512) * (bits & 1 ? 1.F : -1.F));
    const uint16_t bias = float_to_bf16(-bf16_to_float(scale) * (levels - 1) / 2);
    std::memcpy(&matrix.scales[at], &scale, 2);
    std::memcpy(&matrix.biases[at], &bias, 2);
  }
  return matrix;
}

Fp8Tile round_to_fp8(ConstRows values) {
  Fp8Tile tile{std::vector<uint8_t>(values.rows * values.cols)};
  for (int64_t first = 0; first < values.cols; first += kTileRowStep) {
    const ConstRows block = values.slice_cols(first, std::min(kTileRowStep, values.cols - first));
    float largest = 1e-20F;
    for (int64_t r = 0; r < block.rows; ++r) {
      for (const float value : block.row(r)) largest = std::max(largest, std::abs(value));
    }
    const float inverse = 1 / tile.scales.emplace_back(bf16_to_float(float_to_bf16(largest / 448)));
    for (int64_t r = 0; r < block.rows; ++r) {
      uint8_t* codes = &tile.codes[r * values.cols + first];
      for (const float value : block.row(r)) *codes++ = float_to_fp8(value * inverse);
    }
  }
  return tile;
}

}  // namespace bitsmith
