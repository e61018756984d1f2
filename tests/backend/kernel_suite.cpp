#include "backend/kernel_suite.h"

#include <algorithm>
#include <cmath>

namespace bitsmith::testing {

void Kernels::SetUp() {
  if (!isa_supported(GetParam())) GTEST_SKIP() << "this processor lacks " << isa_name(GetParam());
  reference_ = make_reference_backend(one_thread_);
  tuned_ = make_cpu_backend(GetParam(), three_threads_);
  tuned_alone_ = make_cpu_backend(GetParam(), one_thread_);
}

RowBuffer Kernels::random_rows(int64_t rows, int64_t cols, float spread) {
  RowBuffer result(rows, cols);
  float* values = result[0];
  // The cube gives a few large values among many small ones, as activations have.
  for (int64_t i = 0; i < rows * cols; ++i) {
    const float uniform = static_cast<float>(random_()) * 0x1p-31F - 1;
    values[i] = 2 * spread * uniform * uniform * uniform;
  }
  return result;
}

std::span<uint8_t> Kernels::random_bytes(int64_t count) {
  uint8_t* bytes = storage_.emplace_back(count + 1).data() + 1;
  for (int64_t i = 0; i < count; ++i) bytes[i] = static_cast<uint8_t>(random_());
  return {bytes, static_cast<size_t>(count)};
}

Dense Kernels::random_dense(DType type, int64_t count, float spread) {
  const std::span<uint8_t> bytes = std::span(storage_.emplace_back(count * dtype_bytes(type) + 1)).subspan(1);
  encode_floats(type, random_rows(1, count, spread).view().row(0), bytes.data());
  return {type, bytes};
}

MatrixView Kernels::dense_matrix(int64_t rows, int64_t cols, DType type) {
  return {rows, cols, random_dense(type, rows * cols, 0.1F)};
}

MatrixView Kernels::fp8_matrix(int64_t rows, int64_t cols, int block, DType scale_type) {
  const std::span<uint8_t> codes = random_bytes(rows * cols);
  for (uint8_t& code : codes) code = (code & 0x7F) == 0x7F ? 0 : code;
  const int64_t blocks = ceil_div(rows, block) * ceil_div(cols, block);
  return {rows, cols, Fp8Block{block, block, 0, codes, random_dense(scale_type, blocks, 0.002F)}};
}

MatrixView Kernels::affine_matrix(int64_t rows, int64_t cols, AffineSpec spec, DType scale_type) {
  const int64_t groups = rows * cols / spec.group;
  return {rows, cols,
          Affine{spec, random_bytes(rows * cols * spec.bits / 8),
                 random_dense(scale_type, groups, 0.2F / static_cast<float>(1 << spec.bits)),
                 random_dense(scale_type, groups, 0.1F)}};
}

std::string describe(Mode mode) {
  return std::string(mode.activations == Activations::kInt8 ? "int8" : "float") +
         (mode.phase == Phase::kDecode ? " decode" : " prompt");
}

::testing::AssertionResult rows_match(ConstRows actual, ConstRows expected, float tolerance) {
  float largest = 0;
  for (int64_t r = 0; r < expected.rows; ++r) {
    for (const float value : expected.row(r)) largest = std::max(largest, std::abs(value));
  }
  if (largest == 0) return ::testing::AssertionFailure() << "all expected values are zero, which proves nothing";
  for (int64_t r = 0; r < expected.rows; ++r) {
    for (int64_t c = 0; c < expected.cols; ++c) {
      if (std::abs(actual[r][c] - expected[r][c]) <= tolerance * largest) continue;
      return ::testing::AssertionFailure()
             << "[" << r << "][" << c << "] is " << actual[r][c] << ", not " << expected[r][c];
    }
  }
  return ::testing::AssertionSuccess();
}

INSTANTIATE_TEST_SUITE_P(Each, Kernels, ::testing::ValuesIn(kAllIsas), [](const auto& instance) {
  std::string name(isa_name(instance.param));
  std::erase(name, '-');
  return name;
});

}  // namespace bitsmith::testing
