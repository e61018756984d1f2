#pragma once

// Numbers that are part of an operation's definition, and so the same in every back end.
namespace bitsmith {

// Activations share a scale over the group of the weights, or over this many if that is fewer.
inline constexpr int kLargestInt8Group = 64;
// A group of activations is rounded to 127 steps of its largest magnitude, which counts as at least this.
inline constexpr float kSmallestInt8Range = 1e-30F;
// Added to the sum of squares when a DeltaNet scales its queries and keys to unit length.
inline constexpr float kDeltaUnitEpsilon = 1e-6F;

}  // namespace bitsmith
