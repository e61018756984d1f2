#pragma once

#include <string>

#include "backend/cpu/kernel_table.h"

// Large float products by a CBLAS, which is the only way to a Mac's matrix unit.
namespace bitsmith {

using Sgemm = void (*)(int, int, int, int, int, int, float, const float*, int, const float*, int, float, float*, int);

// A BLAS's sums may follow the shape of a call, so products are cut up as for this many threads whatever their number.
inline constexpr int kCutsForBlas = 4;

// Loads a shared library for good, set to one thread. One without cblas_sgemm is an error.
Sgemm load_blas(const std::string& library);
// The library that the variable BITSMITH_BLAS names, and without that, Accelerate on macOS. Null for "none".
Sgemm default_blas();

// As the kernels gemm and float_prompt.
void blas_gemm(Sgemm sgemm, const GemmBlock& block);
void blas_product(Sgemm sgemm, const CpuKernels& kernels, const ProductBlock& block);

}  // namespace bitsmith
