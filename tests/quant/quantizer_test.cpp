#include "quant/quantizer.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <limits>

#include "base/scalar.h"
#include "quant/matrices.h"

namespace bitsmith::testing {
namespace {

struct PlainGroup {
  float scale = 0, bias = 0;
  std::vector<uint8_t> codes;
  double error = 0;
};

// MLX's quantizer, on weights held to `factor` of their range.
PlainGroup plain_round(std::span<const float> weights, int bits, DType type, float factor = 1) {
  const auto top = static_cast<float>((1 << bits) - 1);
  const float low = stored_as(type, std::ranges::min(weights) * factor);
  const float high = stored_as(type, std::ranges::max(weights) * factor);
  const bool low_is_edge = std::abs(low) > std::abs(high);
  const float edge = low_is_edge ? low : high;
  float scale = std::max((high - low) / top, 1e-7F) * (low_is_edge ? 1.0F : -1.0F);
  const float zero_code = std::nearbyint(edge / scale);
  if (zero_code != 0) scale = edge / zero_code;
  const float bias = zero_code != 0 ? edge : 0;
  PlainGroup group{stored_as(type, scale), stored_as(type, bias), {}};
  for (const float weight : weights) {
    const float code = std::clamp(std::nearbyint((std::clamp(weight, low, high) - bias) / scale), 0.0F, top);
    group.codes.push_back(static_cast<uint8_t>(code));
    group.error += std::pow(weight - (group.scale * code + group.bias), 2);
  }
  return group;
}

// The least error that rounding and line fitting reach in turn from 144 ranges, in double.
double plain_search_error(std::span<const float> weights, int bits) {
  const double top = (1 << bits) - 1, low = std::ranges::min(weights), high = std::ranges::max(weights);
  const auto count = static_cast<double>(weights.size());
  double least = std::numeric_limits<double>::infinity();
  for (int start = 0; start < 144; ++start) {
    const int low_step = start / 12 - 3, high_step = start % 12 - 3;
    double bias = low + (high - low) / top * low_step / 8;
    double scale = (high - (high - low) / top * high_step / 8 - bias) / top;
    for (int round = 0; round < 3; ++round) {
      double q = 0, qq = 0, w = 0, qw = 0, error = 0;
      for (const double weight : weights) {
        const double code = std::clamp(std::round((weight - bias) / scale), 0.0, top);
        q += code;
        qq += code * code;
        w += weight;
        qw += code * weight;
        error += std::pow(weight - scale * code - bias, 2);
      }
      least = std::min(least, error);
      scale = (count * qw - q * w) / (count * qq - q * q);
      bias = (w - scale * q) / count;
    }
  }
  return least;
}

// An odd number of rows: zero, constant, of one sign, tiny, large, full of ties, and ordinary.
RowBuffer awkward_weights(DType type) {
  RowBuffer weights = gaussian(19, 128, 1);
  for (int j = 0; j < weights.cols(); ++j) {
    weights[0][j] = 0;
    weights[1][j] = 0.5F;
    weights[2][j] = 1 + std::abs(weights[2][j]);
    weights[3][j] = -1 - std::abs(weights[3][j]);
    weights[4][j] *= 1e-5F;
    weights[5][j] *= 1e4F;
    weights[6][j] = std::round(weights[6][j] * 100) / 8;
    for (int row = 0; row < weights.rows(); ++row) weights[row][j] = stored_as(type, weights[row][j]);
  }
  return weights;
}

double group_error(ConstRows exact, ConstRows rounded, int64_t row, int64_t first, int size,
                   std::span<const float> importance = {}) {
  double error = 0;
  for (int64_t j = first; j < first + size; ++j) {
    error += (importance.empty() ? 1 : importance[j]) * std::pow(exact[row][j] - rounded[row][j], 2);
  }
  return error;
}

template <class Check>
void for_each_format(const Check& check) {
  for (const DType type : {DType::kBf16, DType::kF16, DType::kF32}) {
    const RowBuffer weights = awkward_weights(type);
    for (const int bits : kAffineBits) {
      for (const int group : kAffineGroups) {
        SCOPED_TRACE(::testing::Message() << dtype_name(type) << ", " << bits << " bits, group " << group);
        check(weights.view(), AffineSpec{bits, group}, type);
      }
    }
  }
}

class Quantizer : public ::testing::TestWithParam<Isa> {
 protected:
  void SetUp() override {
    if (!isa_supported(GetParam())) GTEST_SKIP() << "this processor lacks " << isa_name(GetParam());
  }
  static Quantized quantize(ConstRows weights, AffineSpec spec, DType type, Method method,
                            std::span<const float> importance = {}) {
    return quantize_matrix(weights, spec, type, method, importance, GetParam());
  }
};

INSTANTIATE_TEST_SUITE_P(EverySet, Quantizer, ::testing::ValuesIn(kAllIsas));

TEST_P(Quantizer, RtnGivesTheBytesThatMlxGives) {
  RowBuffer ramp(1, 64);
  for (int i = 0; i < 64; ++i) ramp[0][i] = static_cast<float>(i - 20) / 64;
  const AffineMatrix matrix = quantize(ramp, {4, 64}, DType::kBf16, Method::kRtn).matrix;
  EXPECT_EQ(load_unaligned<uint16_t>(matrix.scales.data()), 0xBD8A);
  EXPECT_EQ(load_unaligned<uint16_t>(matrix.biases.data()), 0x3F2C);
  EXPECT_EQ(load_unaligned<uint32_t>(matrix.codes.data()), 0xDDDEEEEF);
  EXPECT_EQ(load_unaligned<uint32_t>(&matrix.codes[28]), 0x00011112U);
}

TEST_P(Quantizer, RtnEqualsThePlainVersion) {
  for_each_format([](ConstRows weights, AffineSpec spec, DType type) {
    AffineMatrix expected(weights.rows, weights.cols, spec, type);
    for (int64_t index = 0; index < weights.rows * weights.cols / spec.group; ++index) {
      const PlainGroup group =
          plain_round({weights.data + index * spec.group, size_t{1} * spec.group}, spec.bits, type);
      pack_codes(group.codes, spec.bits, &expected.codes[index * spec.group * spec.bits / 8]);
      encode_floats(type, {&group.scale, 1}, &expected.scales[index * dtype_bytes(type)]);
      encode_floats(type, {&group.bias, 1}, &expected.biases[index * dtype_bytes(type)]);
    }
    EXPECT_TRUE(same_bytes(quantize(weights, spec, type, Method::kRtn).matrix, expected));
  });
}

TEST_P(Quantizer, ClipFindsTheBestOfItsSixteenRanges) {
  const RowBuffer weights = gaussian(21, 64, 2, DType::kBf16);
  for (const int bits : kAffineBits) {
    const RowBuffer rounded = decoded(quantize(weights, {bits, 64}, DType::kBf16, Method::kClip).matrix);
    for (int64_t row = 0; row < weights.rows(); ++row) {
      double least = std::numeric_limits<double>::infinity();
      for (int step = 0; step < 16; ++step) {
        const float factor = 1 - 0.0125F * static_cast<float>(step);
        least = std::min(least, plain_round(weights.view().row(row), bits, DType::kBf16, factor).error);
      }
      EXPECT_NEAR(group_error(weights, rounded, row, 0, 64), least, least * 1e-4);
    }
  }
}

TEST_P(Quantizer, SearchNeverLosesToRtnInAnyGroup) {
  std::vector<float> uneven;
  uneven.reserve(128);
  for (int j = 0; j < 128; ++j) uneven.push_back(std::pow(10.0F, static_cast<float>(j * 7 % 5) - 2));
  for_each_format([&](ConstRows weights, AffineSpec spec, DType type) {
    const RowBuffer zero(weights.rows, weights.cols);
    const RowBuffer plain = decoded(quantize(weights, spec, type, Method::kRtn).matrix);
    for (const std::span<const float> importance : {std::span<const float>(), std::span<const float>(uneven)}) {
      const RowBuffer searched = decoded(quantize(weights, spec, type, Method::kSearch, importance).matrix);
      for (int64_t row = 0; row < weights.rows; ++row) {
        for (int64_t first = 0; first < weights.cols; first += spec.group) {
          const double float_noise = 1e-13 * group_error(weights, zero, row, first, spec.group, importance);
          ASSERT_LE(group_error(weights, searched, row, first, spec.group, importance),
                    group_error(weights, plain, row, first, spec.group, importance) * 1.001 + float_noise)
              << "row " << row;
        }
      }
    }
  });
}

TEST_P(Quantizer, SearchComesNearAFarWiderPlainSearch) {
  const RowBuffer weights = gaussian(32, 64, 3);
  for (const int bits : {2, 4, 6}) {
    double least = 0;
    for (int64_t row = 0; row < weights.rows(); ++row) least += plain_search_error(weights.view().row(row), bits);
    EXPECT_NEAR(quantize(weights, {bits, 64}, DType::kF32, Method::kSearch).sums.error / least, 1, 0.025) << bits;
  }
}

TEST_P(Quantizer, SearchLeavesNineTenthsOfRtnsErrorAtFourBits) {
  const RowBuffer weights = gaussian(128, 512, 4, DType::kBf16);
  const auto error = [&](Method method) {
    return quantize(weights, {4, 64}, DType::kBf16, method).sums.relative_rms();
  };
  EXPECT_LT(error(Method::kSearch), 0.9 * error(Method::kRtn));
}

TEST_P(Quantizer, ColumnWeightsMoveErrorOffTheirColumns) {
  const RowBuffer weights = gaussian(64, 64, 5);
  std::vector<float> importance(64, 1);
  std::fill_n(importance.begin(), 4, 100.0F);
  const RowBuffer even = decoded(quantize(weights, {4, 64}, DType::kF32, Method::kSearch).matrix);
  const RowBuffer weighted = decoded(quantize(weights, {4, 64}, DType::kF32, Method::kSearch, importance).matrix);
  double before = 0, after = 0;
  for (int64_t row = 0; row < weights.rows(); ++row) {
    before += group_error(weights, even, row, 0, 4);
    after += group_error(weights, weighted, row, 0, 4);
  }
  EXPECT_LT(after, before / 3);
}

TEST_P(Quantizer, SumsDescribeTheMatrixAndRowsDoNotAffectEachOther) {
  const RowBuffer weights = gaussian(37, 64, 6);
  for (const Method method : kAllMethods) {
    const Quantized whole = quantize(weights, {3, 32}, DType::kF16, method);
    const RowBuffer rounded = decoded(whole.matrix), zero(37, 64);
    ErrorSums sums;
    for (int64_t row = 0; row < weights.rows(); ++row) {
      sums += {group_error(weights, rounded, row, 0, 64), group_error(weights, zero, row, 0, 64)};
      const RowBuffer alone = decoded(quantize(weights.view().slice_rows(row, 1), {3, 32}, DType::kF16, method).matrix);
      EXPECT_TRUE(std::ranges::equal(alone.view().row(0), rounded.view().row(row)));
    }
    EXPECT_NEAR(whole.sums.relative_rms(), sums.relative_rms(), 1e-5);
  }
}

TEST_P(Quantizer, BadValuesShowInTheSums) {
  for (const float bad : {std::numeric_limits<float>::quiet_NaN(), std::numeric_limits<float>::infinity(), 1e9F}) {
    RowBuffer weights = gaussian(3, 64, 7);
    weights[1][9] = bad;
    for (const Method method : kAllMethods) EXPECT_FALSE(quantize(weights, {4, 64}, DType::kF16, method).sums.finite());
  }
}

TEST(Method, NamesParseBack) {
  for (const Method method : kAllMethods) EXPECT_EQ(parse_method(method_name(method)), method);
  EXPECT_FALSE(parse_method("gptq"));
}

}  // namespace
}  // namespace bitsmith::testing
