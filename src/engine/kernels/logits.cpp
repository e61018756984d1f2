#include "base/simd_exp.h"
#include "engine/logit_kernels.h"

namespace bitsmith::BITSMITH_ISA {

namespace {

constexpr float kMinusInfinity = -__builtin_inff();
constexpr int64_t kLogitBlock = 16 * int64_t{kLanes};

// The running maximum is the second operand, which max() returns when the first is NaN.
BITSMITH_INLINE float block_max(const float* x) {
  VecF even = splat(kMinusInfinity), odd = even;
  for (int64_t i = 0; i < kLogitBlock; i += 2 * int64_t{kLanes}) {
    even = max(load(x + i), even);
    odd = max(load(x + i + kLanes), odd);
  }
  return max_lane(max(even, odd));
}

int64_t first_largest(const float* x, int64_t count) {
  float best = kMinusInfinity;
  int64_t at = -1, i = 0;
  for (; i + kLogitBlock <= count; i += kLogitBlock) {
    const float largest = block_max(x + i);
    if (largest > best) {
      best = largest;
      at = i;
    }
  }
  for (; i < count; ++i) {
    if (x[i] > best) {
      best = x[i];
      at = i;
    }
  }
  while (at >= 0 && x[at] != best) ++at;
  return at;
}

// Anything under e^−80, and NaN, gives 0.
BITSMITH_INLINE VecF exp_of_negative(VecF x) { return x > -80.0F ? exp(x) : VecF{}; }

float sum_of_exp(const float* x, int64_t count, float shift, float scale) {
  VecF sum{};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) sum += exp_of_negative((load(x + i) - shift) * scale);
  VecF rest = splat(kMinusInfinity);
  for (int lane = 0; i + lane < count; ++lane) rest[lane] = (x[i + lane] - shift) * scale;
  return sum_lanes(sum + exp_of_negative(rest));
}

int64_t collect_from_floor(const float* x, int64_t count, float floor, Token* indices) {
  int64_t found = 0;
  for (int64_t first = 0; first < count; first += kLogitBlock) {
    const bool whole = first + kLogitBlock <= count;
    if (whole && block_max(x + first) < floor) continue;
    const int64_t end = whole ? first + kLogitBlock : count;
    for (int64_t i = first; i < end; ++i) {
      indices[found] = static_cast<Token>(i);
      found += x[i] >= floor ? 1 : 0;
    }
  }
  return found;
}

}  // namespace

const LogitKernels& logit_kernels() {
  static constexpr LogitKernels kKernels{first_largest, sum_of_exp, collect_from_floor};
  return kKernels;
}

}  // namespace bitsmith::BITSMITH_ISA
