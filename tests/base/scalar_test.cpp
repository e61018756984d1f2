#include "base/scalar.h"

#include <gtest/gtest.h>

#include <cmath>

namespace bitsmith {
namespace {

// Every finite value comes back, and each point half way to the next goes to the even one.
void expect_nearest_even(float (*widen)(uint16_t), uint16_t (*narrow)(float), uint16_t largest) {
  for (uint16_t bits = 0; bits < largest; ++bits) {
    const float low = widen(bits), high = widen(bits + 1), middle = low + (high - low) / 2;
    ASSERT_EQ(narrow(low), bits);
    ASSERT_EQ(narrow(-low), bits | 0x8000);
    ASSERT_EQ(narrow(middle), bits + bits % 2);
    ASSERT_EQ(narrow(std::nextafter(middle, high)), bits + 1);
    ASSERT_EQ(narrow(std::nextafter(middle, low)), bits);
  }
}

TEST(Scalar, Bf16RoundsToNearestEven) {
  EXPECT_EQ(bf16_to_float(0x3FC0), 1.5F);
  EXPECT_TRUE(std::isnan(bf16_to_float(float_to_bf16(NAN))));
  expect_nearest_even(bf16_to_float, float_to_bf16, 0x7F7F);
}

TEST(Scalar, F16RoundsToNearestEvenAndOverflowsToInfinity) {
  EXPECT_EQ(f16_to_float(0x0001), 0x1p-24F);
  EXPECT_EQ(f16_to_float(0x7BFF), 65504);
  EXPECT_EQ(float_to_f16(65519), 0x7BFF);
  EXPECT_EQ(f16_to_float(float_to_f16(65520)), INFINITY);
  expect_nearest_even(f16_to_float, float_to_f16, 0x7BFF);
}

TEST(Scalar, Fp8FollowsItsDefinition) {
  for (int code = 0; code < 0x7F; ++code) {
    const int exponent = code >> 3, mantissa = code & 7;
    const double value = exponent == 0 ? std::ldexp(mantissa, -9) : std::ldexp(1 + mantissa / 8.0, exponent - 7);
    EXPECT_EQ(fp8_to_float(code), value);
    EXPECT_EQ(fp8_to_float(code | 0x80), -value);
  }
  EXPECT_TRUE(std::isnan(fp8_to_float(0x7F)));
  EXPECT_TRUE(std::isnan(fp8_to_float(0xFF)));
}

}  // namespace
}  // namespace bitsmith
