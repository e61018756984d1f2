#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace bitsmith {

// One of MLX's modes beside affine: a weight is a small float times the one-byte scale of its group.
struct FloatMode {
  std::string_view name;
  int bits;             // 4: E2M1; 8: E4M3
  int group;            // weights to a scale
  bool has_e4m3_scale;  // else it is E8M0, a power of two

  // `weights` has room for whole groups.
  void decode(const uint8_t* codes, const uint8_t* scales, float multiplier, std::span<float> weights) const;
};

inline constexpr FloatMode kFloatModes[] = {{"mxfp4", 4, 32, false}, {"nvfp4", 4, 16, true}, {"mxfp8", 8, 32, false}};
inline constexpr const FloatMode* kMxfp4 = &kFloatModes[0];

// nvfp4's global scale is the largest magnitude of a matrix, which the largest scale times the largest code stands for.
inline constexpr float kNvfp4Range = 448 * 6;

}  // namespace bitsmith
