#pragma once

#include <cstdint>
#include <span>

namespace bitsmith {

using Token = int32_t;
using Bytes = std::span<const uint8_t>;

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

}  // namespace bitsmith
