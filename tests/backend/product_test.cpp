#include <algorithm>
#include <cmath>

#include "backend/kernel_suite.h"
#include "base/error.h"
#include "format/affine.h"

namespace bitsmith::testing {
namespace {

// Float rounding over a few thousand terms.
constexpr float kSumTolerance = 2e-5F;
constexpr DType kFloatTypes[] = {DType::kBf16, DType::kF16, DType::kF32};
constexpr std::pair<Activations, float> kRoundings[] = {{Activations::kFloat, kSumTolerance},
                                                        {Activations::kInt16, 1e-3F},
                                                        {Activations::kBf16, 0x1p-7F},
                                                        {Activations::kInt8, 0.03F}};

TEST_P(Kernels, AffineProductsMatchAtEveryWidthAndGroup) {
  int round = 0;
  for (const int bits : kAffineBits) {
    for (const int group : kAffineGroups) {
      // Short rows, then rows longer than a panel; both an odd number of groups.
      for (const int64_t cols : {3 * group, 1024 + group}) {
        const int64_t rows = cols > 1024 ? 5 : 37, tokens = 1 + round % 11;
        SCOPED_TRACE(fmt::format("{} bits, group {}, {} x {}, {} tokens", bits, group, rows, cols, tokens));
        const MatrixView weight = affine_matrix(rows, cols, {bits, group}, kFloatTypes[round++ % 3]);
        const RowBuffer x = random_rows(tokens, cols);
        expect_products_match(weight, x);
        expect_products_match(weight, x.view().slice_rows(0, 1));
      }
    }
  }
}

TEST_P(Kernels, LargestCodesAndActivationsDoNotSaturate) {
  for (const int bits : kAffineBits) {
    for (const uint8_t byte : {0x00, 0xFF}) {
      MatrixView weight = affine_matrix(3, 128, {bits, 64}, DType::kBf16);
      const std::vector<uint8_t> codes(3 * 128 * bits / 8, byte);
      std::get<Affine>(weight.data).codes = codes;
      RowBuffer x(3, 128);
      fill_rows(x.view().slice_rows(0, 1), 1);
      fill_rows(x.view().slice_rows(1, 1), -1);
      expect_products_match(weight, x);
    }
  }
}

// Sums in 16 bits run longer where a group's activations leave room. These lie on both sides of that border.
TEST_P(Kernels, LargestCodesDoNotOverflowOnActivationsOfOneSign) {
  for (const int bits : {4, 5, 6}) {
    for (const int group : {32, 64}) {
      MatrixView weight = affine_matrix(3, 512, {bits, group}, DType::kBf16);
      const std::vector<uint8_t> codes(3 * 512 * bits / 8, 0xFF);
      std::get<Affine>(weight.data).codes = codes;
      for (int level = 50; level < 70; ++level) {
        SCOPED_TRACE(fmt::format("{} bits, groups of {}, near {}", bits, group, level));
        RowBuffer x(2, 512);
        for (int col = 0; col < 512; ++col) {
          const int spread = col / 64 * 7, size = level - spread + static_cast<int>(random_() % (2 * spread + 1));
          // One value of the other sign makes each step exactly 1.
          x[0][col] = static_cast<float>(col % group == 0 ? -127 : size);
          x[1][col] = -x[0][col];
        }
        for (const int row : {0, 1}) expect_products_match(weight, x.view().slice_rows(row, 1));
      }
    }
  }
}

TEST_P(Kernels, AnActivationThatIsNotFiniteSpoilsItsOwnRowOnly) {
  const MatrixView weight = affine_matrix(5, 192, {5, 64}, DType::kBf16);
  for (const float bad : {NAN, INFINITY}) {
    RowBuffer x = random_rows(2, 192), y(2, 5);
    x[0][70] = bad;
    for (const Mode mode : kAllModes) {
      tuned_->matmul(weight, x, y, mode);
      EXPECT_FALSE(std::isfinite(y[0][0])) << describe(mode);
      EXPECT_TRUE(std::isfinite(y[1][0])) << describe(mode);
    }
  }
}

TEST_P(Kernels, DenseAndFp8ProductsMatchOnOddShapes) {
  for (const DType type : kFloatTypes) {
    for (const int64_t cols : {1, 45, 301}) {
      SCOPED_TRACE(fmt::format("{}, {} columns", dtype_name(type), cols));
      const RowBuffer x = random_rows(7, cols);
      expect_products_match(dense_matrix(70, cols, type), x);
      expect_products_match(fp8_matrix(70, cols, cols > 128 ? 128 : 20, type).slice_rows(23, 41), x);
    }
  }
}

TEST_P(Kernels, ARowDependsOnNeitherItsBatchNorTheThreads) {
  const RowBuffer x = random_rows(301, 128);
  const MatrixView weights[] = {affine_matrix(700, 128, {5, 64}, DType::kBf16),
                                affine_matrix(33, 128, {8, 32}, DType::kF16), dense_matrix(70, 128, DType::kBf16)};
  for (const Mode mode : kAllModes) {
    RowBuffer y[] = {{301, 700}, {301, 33}, {301, 70}};
    const Product products[] = {{&weights[0], y[0]}, {&weights[1], y[1]}, {&weights[2], y[2]}};
    tuned_->matmul(x, products, mode);
    for (const Product& product : products) {
      for (const int64_t row : {0, 155, 156, 300}) {
        RowBuffer alone(1, product.y.cols);
        tuned_alone_->matmul(*product.weight, x.view().slice_rows(row, 1), alone, mode);
        EXPECT_TRUE(rows_match(product.y.slice_rows(row, 1), alone, 0)) << describe(mode);
      }
    }
  }
}

TEST_P(Kernels, GemmMatchesWithEveryOption) {
  struct Shape {
    int64_t rows, cols, depth;
  };
  for (const auto& [rows, cols, depth] :
       {Shape{17, 70, 515}, Shape{300, 21, 5}, Shape{5, 530, 3}, Shape{9, 33, 1100}}) {
    for (int flags = 0; flags < 32; ++flags) {
      const auto& [rounding, tolerance] = kRoundings[flags / 8];
      const GemmOptions options{(flags & 1) != 0, (flags & 2) != 0, -0.5F, (flags & 4) != 0, false, rounding};
      const RowBuffer a = options.transpose_a ? random_rows(depth, rows) : random_rows(rows, depth);
      const RowBuffer b = options.transpose_b ? random_rows(cols, depth) : random_rows(depth, cols);
      RowBuffer actual = random_rows(rows, cols + 3), expected(actual.view());
      tuned_->gemm(a, b, actual.view().slice_cols(1, cols), options);
      reference_->gemm(a, b, expected.view().slice_cols(1, cols), options);
      EXPECT_TRUE(rows_match(actual, expected, tolerance)) << rows << " rows, options " << flags;
    }
  }
}

TEST_P(Kernels, RoundedGemmNeitherOverflowsNorHidesWhatIsNotFinite) {
  for (const auto& [rounding, tolerance] : kRoundings) {
    // Equal values give the largest sums, and a lone one the largest code.
    RowBuffer x(600, 4), actual(4, 4), expected(4, 4);
    fill_rows(x.view().slice_cols(0, 1), 3);
    fill_rows(x.view().slice_cols(1, 1), -3);
    x[77][2] = -70;
    const GemmOptions options{.transpose_a = true, .rounding = rounding};
    tuned_->gemm(x, x, actual, options);
    reference_->gemm(x, x, expected, options);
    EXPECT_TRUE(rows_match(actual, expected, tolerance)) << activations_name(rounding);
    for (const float bad : {NAN, INFINITY}) {
      x[5][0] = bad;
      tuned_->gemm(x, x, actual, options);
      EXPECT_FALSE(std::isfinite(actual[0][0])) << activations_name(rounding);
      EXPECT_NEAR(actual[1][1], 5400, 5400 * tolerance);
    }
  }
}

TEST_P(Kernels, RoundedProductsAreCloseAndKeepRowsApart) {
  for (const int64_t cols : {1, 45, 576}) {
    RowBuffer x(301, cols), actual(301, 70), expected(301, 70), alone(1, 70);
    decode_rows(dense_matrix(301, cols, DType::kBf16), 0, x);
    std::vector weights = {dense_matrix(70, cols, DType::kBf16), fp8_matrix(70, cols, 20, DType::kF32)};
    if (cols % 64 == 0) weights.push_back(affine_matrix(70, cols, {5, 64}, DType::kBf16));
    for (size_t i = 0; i < 2 * weights.size(); ++i) {
      const MatrixView& weight = weights[i / 2];
      const auto& [rounding, tolerance] = kRoundings[1 + i % 2];
      const Mode mode{rounding};
      tuned_->matmul(weight, x, actual, mode);
      reference_->matmul(weight, x.view().slice_rows(260, 41), expected.view().slice_rows(0, 41), mode);
      EXPECT_TRUE(rows_match(actual.view().slice_rows(260, 41), expected.view().slice_rows(0, 41), tolerance)) << cols;
      tuned_alone_->matmul(weight, x.view().slice_rows(170, 1), alone, mode);
      EXPECT_TRUE(rows_match(actual.view().slice_rows(170, 1), alone, 0)) << cols;
    }
  }
}

TEST_P(Kernels, GemmFillsTheWholeLowerTriangle) {
  const RowBuffer x = random_rows(3, 531);
  RowBuffer actual(531, 531), expected(531, 531);
  for (const auto& [rounding, tolerance] : kRoundings) {
    tuned_->gemm(x, x, actual, {.transpose_a = true, .lower_only = true, .rounding = rounding});
    tuned_alone_->gemm(x, x, expected, {.transpose_a = true, .rounding = rounding});
    for (int64_t r = 0; r < 531; ++r) ASSERT_TRUE(rows_match({actual[r], 1, r + 1}, {expected[r], 1, r + 1}, 0)) << r;
  }
}

TEST_P(Kernels, RoutingMatchesAndTiesGoToTheLowerExpert) {
  RowBuffer logits = random_rows(9, 37, 3);
  fill_rows(logits.view().slice_rows(4, 1), 2);
  for (const bool renormalize : {false, true}) {
    Routing actual, expected;
    tuned_->route(logits, 5, renormalize, actual);
    reference_->route(logits, 5, renormalize, expected);
    EXPECT_EQ(actual.experts, expected.experts);
    EXPECT_EQ(actual.experts[24], 4);
    EXPECT_TRUE(rows_match({actual.weights.data(), 9, 5}, {expected.weights.data(), 9, 5}, 1e-6F));
  }
}

TEST_P(Kernels, ExpertsMatchAndKeepRowsApart) {
  std::vector<MatrixView> gate, up, down;
  for (int expert = 0; expert < 5; ++expert) {
    gate.push_back(affine_matrix(96, 128, {4, 64}, DType::kBf16));
    up.push_back(affine_matrix(96, 128, {3, 32}, DType::kBf16));
    down.push_back(affine_matrix(128, 96, {6, 32}, DType::kBf16));
  }
  const RowBuffer x = random_rows(310, 128), start = random_rows(310, 128, 0.1F);
  RowBuffer logits = random_rows(310, 5);
  // One expert takes every row, which is more than a block holds, and one takes none.
  fill_rows(logits.view().slice_cols(1, 1), 2.5F);
  fill_rows(logits.view().slice_cols(3, 1), -9);
  Routing routing, last_rows;
  reference_->route(logits, 2, true, routing);
  reference_->route(logits.view().slice_rows(307, 3), 2, true, last_rows);
  for (size_t i = 0; i < 2 * std::size(kAllModes); ++i) {
    const Mode mode = kAllModes[i / 2];
    const Experts experts = i % 2 == 0 ? Experts{gate, up, down} : Experts{gate, {}, down, Nonlinearity::kReluSquared};
    RowBuffer actual(start.view()), alone(start.view().slice_rows(307, 3)), expected(alone.view());
    tuned_->add_experts(experts, routing, x, actual, mode);
    tuned_alone_->add_experts(experts, last_rows, x.view().slice_rows(307, 3), alone, mode);
    reference_->add_experts(experts, last_rows, x.view().slice_rows(307, 3), expected, defined(mode));
    EXPECT_TRUE(rows_match(actual.view().slice_rows(307, 3), alone, 0)) << describe(mode);
    // A hidden value on a rounding border may land one int8 step away.
    EXPECT_TRUE(rows_match(alone, expected, mode.activations == Activations::kInt8 ? 2e-3F : kSumTolerance))
        << describe(mode);
  }
}

}  // namespace
}  // namespace bitsmith::testing
