#pragma once

#include <gtest/gtest.h>

#include <random>
#include <string>

#include "backend/mlx/mlx_backend.h"
#include "backend/reference/reference_backend.h"

namespace bitsmith::testing {

// Compares one instruction set or one of MLX's devices, on three threads, with the reference and with itself on one
// thread. A device is given every call that it can do, without TF32.
class Kernels : public ::testing::TestWithParam<std::string_view> {
 protected:
  void SetUp() override;

  bool on_device() const { return tuned_->device() != nullptr; }
  // The mode in which the reference defines a product. A device does not round a prompt's activations.
  Mode defined(Mode mode) const { return on_device() && mode.phase == Phase::kPrompt ? Mode() : mode; }
  // No value differs by more than `tolerance` times the largest expected magnitude. 0 asks for equality, except of a
  // device, whose sums follow the shape of a call.
  ::testing::AssertionResult rows_match(ConstRows actual, ConstRows expected, float tolerance) const;
  // In every mode, and its decoded values too.
  void expect_products_match(const MatrixView& weight, ConstRows x);
  // As `tuned_`, by other rules.
  std::unique_ptr<Backend> device_backend(ThreadPool& pool, DeviceRules rules) const;

  RowBuffer random_rows(int64_t rows, int64_t cols, float spread = 1);
  // Random weights at an odd address, each part ending where its memory does, so a sanitizer sees any over-read.
  Dense random_dense(DType type, int64_t count, float spread);
  MatrixView dense_matrix(int64_t rows, int64_t cols, DType type);
  MatrixView fp8_matrix(int64_t rows, int64_t cols, int block, DType scale_type);
  MatrixView affine_matrix(int64_t rows, int64_t cols, AffineSpec spec, DType scale_type);
  std::span<uint8_t> random_bytes(int64_t count);

  ThreadPool one_thread_{1}, three_threads_{3};
  std::unique_ptr<Backend> reference_, tuned_, tuned_alone_;
  std::mt19937 random_{7};

 private:
  std::vector<std::vector<uint8_t>> storage_;
};

inline constexpr Mode kAllModes[] = {{Activations::kFloat, Phase::kPrompt},
                                     {Activations::kFloat, Phase::kDecode},
                                     {Activations::kInt8, Phase::kPrompt},
                                     {Activations::kInt8, Phase::kDecode}};
std::string describe(Mode mode);

}  // namespace bitsmith::testing
