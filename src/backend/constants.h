#pragma once

// Choices and numbers that are part of an operation's definition, and so the same in every back end.
namespace bitsmith {

// The function of the gate in a gated MLP. kGeluTanh is x · σ(kGeluLinear · x + kGeluCubic · x³).
// With kClampedSwiglu, the gate g is at most kSwigluLimit and the other factor u within ± that, and their product is
// g · σ(kSwigluSlope · g) · (u + 1).
// kReluSquared is max(x, 0)², for an MLP without a second factor.
enum class Nonlinearity { kSilu, kGeluTanh, kClampedSwiglu, kReluSquared };
inline constexpr float kSwigluLimit = 7, kSwigluSlope = 1.702F;
// 2√(2/π), and 0.044715 times that.
inline constexpr float kGeluLinear = 1.59576912F, kGeluCubic = 0.0713548163F;

// Activations share a scale over the group of the weights, or over this many if that is fewer.
inline constexpr int kLargestInt8Group = 64;
// A group of activations is rounded to 127 steps of its largest magnitude, which counts as at least this.
inline constexpr float kSmallestInt8Range = 1e-30F;
// In an integer cache, this many channels of one key or value share a scale, and the largest becomes ±kv_steps.
// 4,000 is as much as a sum of products holds in 32 bits.
inline constexpr int kKvStrip = 64;
constexpr float kv_steps(int bits) { return bits == 8 ? 127 : 4000; }
// Added to the sum of squares when a DeltaNet scales its queries and keys to unit length.
inline constexpr float kDeltaUnitEpsilon = 1e-6F;

}  // namespace bitsmith
