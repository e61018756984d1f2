#include "backend/kernel_suite.h"

#include <algorithm>
#include <cmath>

#include "backend/mlx/plugin_loader.h"

namespace bitsmith::testing {

void Kernels::SetUp() {
  reference_ = make_reference_backend(one_thread_);
  if (const auto* isa = std::ranges::find(kAllIsas, GetParam(), isa_name); isa != std::end(kAllIsas)) {
    if (!isa_supported(*isa)) GTEST_SKIP() << "this processor lacks " << GetParam();
    tuned_ = std::make_unique<CpuBackend>(*isa, three_threads_);
    tuned_alone_ = std::make_unique<CpuBackend>(*isa, one_thread_);
    return;
  }
  if (find_plugin().empty()) GTEST_SKIP() << "the MLX plug-in is not built, or BITSMITH_PLUGIN does not name it";
  DeviceRules rules = kAllOnDevice;
  rules.allows_tf32 = false;
  tuned_ = device_backend(three_threads_, rules);
  tuned_alone_ = device_backend(one_thread_, rules);
  if (!on_device() && GetParam() == "gpu") GTEST_SKIP() << tuned_->why_no_gpu();
  ASSERT_TRUE(on_device()) << tuned_->why_no_gpu();
}

std::unique_ptr<Backend> Kernels::device_backend(ThreadPool& pool, DeviceRules rules) const {
  return std::make_unique<MlxBackend>(
      pool, rules, [&pool, gpu = GetParam() == "gpu"] { return MlxDevice(load_plugin(), gpu, pool); });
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

void Kernels::expect_products_match(const MatrixView& weight, ConstRows x) {
  RowBuffer decoded(weight.rows, weight.cols), plain(weight.rows, weight.cols);
  tuned_->decode(weight, 0, decoded);
  reference_->decode(weight, 0, plain);
  EXPECT_TRUE(rows_match(decoded, plain, 0));
  for (const Mode mode : kAllModes) {
    RowBuffer actual(x.rows, weight.rows), expected(x.rows, weight.rows);
    fill_rows(actual, 99);
    tuned_->matmul(weight, x, actual, mode);
    reference_->matmul(weight, x, expected, defined(mode));
    EXPECT_TRUE(rows_match(actual, expected, 2e-5F)) << describe(mode);
  }
}

std::string describe(Mode mode) {
  return std::string(mode.activations == Activations::kInt8 ? "int8" : "float") +
         (mode.phase == Phase::kDecode ? " decode" : " prompt");
}

::testing::AssertionResult Kernels::rows_match(ConstRows actual, ConstRows expected, float tolerance) const {
  if (tolerance == 0 && on_device()) tolerance = 5e-6F;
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

std::vector<std::string_view> kernel_sets() {
  std::vector<std::string_view> names = {"mlx-cpu", "gpu"};
  for (const Isa isa : kAllIsas) names.push_back(isa_name(isa));
  return names;
}

INSTANTIATE_TEST_SUITE_P(Each, Kernels, ::testing::ValuesIn(kernel_sets()), [](const auto& instance) {
  std::string name(instance.param);
  std::erase(name, '-');
  return name;
});

}  // namespace bitsmith::testing
