#include "backend/kernel_suite.h"
#include "format/float_modes.h"

namespace bitsmith::testing {
namespace {

// With scales near 2^-5. With a step of 2, it is the odd rows of a matrix twice as high.
MatrixView mxfp4_matrix(int64_t rows, int64_t cols, int step, std::span<uint8_t> codes, std::span<uint8_t> scales) {
  for (uint8_t& scale : scales) scale = 120 + scale % 5;
  return {rows, cols,
          SmallFloats{kMxfp4, codes.subspan((step - 1) * cols / 2), scales.subspan((step - 1) * cols / 32), 1, step}};
}

TEST_P(Kernels, Mxfp4ProductsMatch) {
  for (const int step : {1, 2}) {
    for (const int64_t cols : {32, 96, 1056}) {
      const int64_t rows = cols > 1024 ? 5 : 37, count = step * rows * cols;
      const MatrixView weight =
          mxfp4_matrix(rows, cols, step, random_bytes(count / 2), random_bytes(count / 32)).slice_rows(1, rows - 1);
      RowBuffer decoded(weight.rows, cols), plain(weight.rows, cols);
      tuned_->decode(weight, 0, decoded);
      reference_->decode(weight, 0, plain);
      EXPECT_TRUE(rows_match(decoded, plain, 0));
      RowBuffer x = random_rows(7, cols);
      fill_rows(x.view().slice_rows(0, 1), 1);  // the largest sums
      for (const Mode mode : kAllModes) {
        RowBuffer actual(7, weight.rows), expected(7, weight.rows);
        tuned_->matmul(weight, x, actual, mode);
        reference_->matmul(weight, x, expected, defined(mode));
        EXPECT_TRUE(rows_match(actual, expected, 2e-5F)) << describe(mode) << ", " << cols << " columns, step " << step;
      }
    }
  }
}

TEST_P(Kernels, ATransposedMatrixGivesTheStoredColumns) {
  for (const MatrixView& stored : {dense_matrix(9, 320, DType::kBf16), fp8_matrix(9, 320, 20, DType::kF32),
                                   affine_matrix(9, 320, {3, 32}, DType::kF16)}) {
    RowBuffer plain(9, 320), actual(150, 9);
    reference_->decode(stored, 0, plain);
    tuned_->decode(stored.transposed(1, 2).slice_rows(7, 153), 3, actual);
    for (int64_t i = 0; i < actual.rows() * 9; ++i) ASSERT_EQ(actual[i / 9][i % 9], plain[i % 9][1 + 2 * (10 + i / 9)]);
  }
}

TEST_P(Kernels, EachHeadMeetsItsOwnMatrix) {
  std::vector<MatrixView> heads(3);
  for (MatrixView& head : heads) head = affine_matrix(21, 64, {6, 32}, DType::kBf16);
  const RowBuffer x = random_rows(15, 70);
  for (const Mode mode : kAllModes) {
    RowBuffer actual(15, 25), expected(15, 25);
    tuned_->matmul_by_head(heads, x.view().slice_cols(2, 64), actual.view().slice_cols(1, 21), mode);
    reference_->matmul_by_head(heads, x.view().slice_cols(2, 64), expected.view().slice_cols(1, 21), mode);
    EXPECT_TRUE(rows_match(actual, expected, 2e-5F)) << describe(mode);
  }
}

TEST_P(Kernels, SigmoidRoutingMatches) {
  RowBuffer logits = random_rows(20, 24, 3);
  const RowBuffer bias = random_rows(1, 24, 0.3F);
  for (const SigmoidChoice choice : {SigmoidChoice{bias.view().row(0)}, SigmoidChoice{bias.view().row(0), 6, 2}}) {
    // The second is more than the chosen groups hold.
    for (const int ranks : {3, 13}) {
      Routing actual, expected;
      tuned_->route_by_sigmoid(logits, ranks, choice, actual);
      reference_->route_by_sigmoid(logits, ranks, choice, expected);
      EXPECT_EQ(actual.experts, expected.experts);
      EXPECT_TRUE(rows_match({actual.weights.data(), 20, ranks}, {expected.weights.data(), 20, ranks}, 1e-6F));
    }
  }
}

TEST_P(Kernels, ExpertsWithBiasesMatch) {
  const auto stack = [&](int64_t rows, int64_t cols) {
    std::vector<MatrixView> all(3);
    for (MatrixView& each : all)
      each = mxfp4_matrix(rows, cols, 1, random_bytes(rows * cols / 2), random_bytes(rows * cols / 32));
    return all;
  };
  const std::vector<MatrixView> gate = stack(96, 160), up = stack(96, 160), down = stack(160, 96);
  const RowBuffer inner = random_rows(2, 288, 5), outer = random_rows(1, 480), x = random_rows(5, 160, 3);
  const Experts experts{
      gate, up, down, Nonlinearity::kClampedSwiglu, inner.view().row(0), inner.view().row(1), outer.view().row(0)};
  Routing routing;
  reference_->route(random_rows(5, 3), 2, true, routing);
  for (const Mode mode : kAllModes) {
    RowBuffer actual(5, 160), expected(5, 160);
    tuned_->add_experts(experts, routing, x, actual, mode);
    reference_->add_experts(experts, routing, x, expected, defined(mode));
    // A hidden value on a rounding border may land one int8 step away.
    EXPECT_TRUE(rows_match(actual, expected, mode.activations == Activations::kInt8 ? 3e-3F : 2e-5F)) << describe(mode);
  }
}

}  // namespace
}  // namespace bitsmith::testing
