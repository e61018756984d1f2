#include "quant/exact_grid.h"

#include <gtest/gtest.h>

#include "quant/matrices.h"

namespace bitsmith::testing {
namespace {

// Each group has its own scale and zero, and uses only some of the codes.
RowBuffer random_grid(AffineSpec spec, DType type, std::mt19937& random) {
  RowBuffer values(4, int64_t{4} * spec.group);
  const int count = 1 << spec.bits;
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int64_t row = 0; row < 4; ++row) {
    for (int64_t first = 0; first < values.view().cols; first += spec.group) {
      const float scale = stored_as(type, 1e-3F * static_cast<float>(1 + below(50)));
      const int low = below(2) * below(count), span = below(2) == 0 ? count - low : 1 + below(count - low);
      for (float& value : values.view().row(row).subspan(first, spec.group)) {
        const int steps = low + below(span) - count / 2;
        value = scale * static_cast<float>(steps);
      }
    }
  }
  return values;
}

TEST(ExactGrid, SymmetricGridsOfEveryWidthLoseNothing) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 20; ++trial) {
    for (const DType type : {DType::kBf16, DType::kF16}) {
      for (const int bits : kAffineBits) {
        const AffineSpec spec{bits, kAffineGroups[trial % std::size(kAffineGroups)]};
        const RowBuffer weights = random_grid(spec, type, random);
        EXPECT_TRUE(lies_on_grid(weights, spec)) << bits << " bits, trial " << trial;
        EXPECT_EQ(quantize_matrix(weights, spec, type, Method::kSearch).sums.relative_rms(), 0)
            << bits << " bits, trial " << trial;
      }
    }
  }
}

TEST(ExactGrid, EightBitsThatBfloat16HoldsExactlyAreFound) {
  RowBuffer weights(1, 32);
  for (int i = 0; i < 32; ++i) weights.view().row(0)[i] = 0.125F * static_cast<float>(i * i % 251 - 128);
  EXPECT_TRUE(lies_on_grid(weights, {8, 32}));
}

TEST(ExactGrid, OrdinaryWeightsLieOnNone) {
  for (const int bits : kAffineBits) {
    for (const DType type : {DType::kBf16, DType::kF32}) {
      EXPECT_FALSE(lies_on_grid(gaussian(2, 256, bits, type), {bits, 32})) << bits;
    }
  }
}

TEST(ExactGrid, OneWeightOffTheGridIsNoticed) {
  RowBuffer weights(1, 64);
  for (int i = 0; i < 64; ++i) weights.view().row(0)[i] = 0.25F * static_cast<float>(i % 16 - 8);
  EXPECT_TRUE(lies_on_grid(weights, {4, 32}));
  EXPECT_FALSE(lies_on_grid(weights, {3, 32}));
  weights.view().row(0)[41] += 0.1F;
  EXPECT_FALSE(lies_on_grid(weights, {4, 32}));
}

}  // namespace
}  // namespace bitsmith::testing
