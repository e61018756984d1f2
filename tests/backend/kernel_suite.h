#pragma once

#include <gtest/gtest.h>

#include <random>
#include <string>

#include "backend/cpu/cpu_backend.h"
#include "backend/reference/reference_backend.h"

namespace bitsmith::testing {

// Compares one instruction set, on three threads, with the reference and with itself on one thread.
class Kernels : public ::testing::TestWithParam<Isa> {
 protected:
  void SetUp() override;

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

// No value differs by more than `tolerance` times the largest expected magnitude. 0 asks for equality.
::testing::AssertionResult rows_match(ConstRows actual, ConstRows expected, float tolerance);

}  // namespace bitsmith::testing
