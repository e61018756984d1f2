#include "eval/score_kernels.h"

#include "base/simd_exp.h"

namespace bitsmith::BITSMITH_ISA {

namespace {

// For x ≤ 0. It stops at e^−60, which adds nothing to a sum of at least 1 and keeps later products normal.
BITSMITH_INLINE VecF exp_of_negative(VecF x) { return exp(max(x, splat(-60))); }

LogitSummary summarize(const float* logits, int64_t count, float* exps) {
  const int64_t whole = count - count % kLanes;
  VecF largest_lanes = splat(logits[0]);
  for (int64_t i = 0; i < whole; i += kLanes) largest_lanes = max(largest_lanes, load(logits + i));
  float largest = max_lane(largest_lanes);
  for (int64_t i = whole; i < count; ++i) largest = logits[i] > largest ? logits[i] : largest;

  // Adding x · 0 carries a NaN or an infinity past the clamp.
  const auto term = [largest](VecF x) { return fma(x, VecF{}, exp_of_negative(x - largest)); };
  VecF sum{};
  for (int64_t i = 0; i < whole; i += kLanes) {
    const VecF value = term(load(logits + i));
    store(exps + i, value);
    sum += value;
  }
  store_first(exps + whole, term(min(load_first(logits + whole, count - whole), splat(largest))), count - whole);
  for (int64_t i = whole; i < count; ++i) sum[0] += exps[i] + logits[i] * 0;
  return {largest, sum_lanes(sum)};
}

float weighted_difference(const float* weights, const float* a, const float* b, int64_t count) {
  VecF sum{};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) sum = fma(load(weights + i), load(a + i) - load(b + i), sum);
  const int64_t rest = count - i;
  return sum_lanes(fma(load_first(weights + i, rest), load_first(a + i, rest) - load_first(b + i, rest), sum));
}

}  // namespace

const ScoreKernels& score_kernels() {
  static constexpr ScoreKernels kTable{summarize, weighted_difference};
  return kTable;
}

}  // namespace bitsmith::BITSMITH_ISA
