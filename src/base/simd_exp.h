#pragma once

#include "base/simd.h"

namespace bitsmith::BITSMITH_ISA {

// Within 2 ulp. It gives 0 rather than a subnormal, and stays finite.
BITSMITH_INLINE VecF exp(VecF x) {
  const VecF bounded = min(splat(88.F), max(splat(-87.F), x));
  const VecF twos = round(bounded * 1.44269504F);
  // ln 2 in two parts, the first short enough for an exact product.
  const VecF rest = fma(twos, splat(2.12194440e-4F), fma(twos, splat(-0.693359375F), bounded));
  constexpr float kSeries[] = {1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 0.5F, 1, 1};
  VecF sum = splat(1.F / 5040);
#pragma GCC unroll 7
  for (const float term : kSeries) sum = fma(sum, rest, splat(term));
  return x < -87.F ? VecF{} : sum * (VecF)((round_to_int(twos) + 127) << 23);
}

}  // namespace bitsmith::BITSMITH_ISA
