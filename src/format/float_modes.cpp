#include "format/float_modes.h"

#include <cmath>

#include "base/scalar.h"

namespace bitsmith {

void FloatMode::decode(const uint8_t* codes, const uint8_t* scales, float multiplier, std::span<float> weights) const {
  static constexpr float kE2m1[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
  for (size_t first = 0; first < weights.size(); first += group, ++scales) {
    const float scale = multiplier * (has_e4m3_scale ? fp8_to_float(*scales) : std::ldexp(1.F, *scales - 127));
    for (size_t i = first; i < first + group; ++i) {
      weights[i] = scale * (bits == 8 ? fp8_to_float(codes[i]) : kE2m1[(codes[i / 2] >> (i % 2 * 4)) & 15]);
    }
  }
}

}  // namespace bitsmith
