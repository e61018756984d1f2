#pragma once

#include <cstdint>

// Sizes of the pieces that calibration works in. Sums are taken piece by piece, so none may follow the memory at hand.
namespace bitsmith {

inline constexpr int64_t kChunkRows = 2048;  // tokens through a layer at once
inline constexpr int64_t kBatchRows = 1024;  // tokens through one MLP at once
inline constexpr int64_t kBandRows = 8192;   // rows of a matrix held as floats at once

}  // namespace bitsmith
