#pragma once

#include <algorithm>

#include "backend/backend.h"
#include "backend/cpu/blas.h"
#include "backend/cpu/kernel_table.h"

// The operations of the CPU back end: each cuts its work into blocks for the kernels.
// Scratch is kept for each thread, so they may run inside pool tasks and allocate nothing once warm.
namespace bitsmith {

struct Cpu {
  CpuKernels kernels;
  ThreadPool& pool;
  Sgemm blas = nullptr;
  bool has_matrix_unit = false;  // its bf16 products are faster than any in vectors
  IntegerProducts integers = kernels.integer_products();

  // The fastest form of float operands that is about as exact as `wanted`, or better.
  Activations rounding_for(Activations wanted) const;
  bool uses_blas(Activations wanted) const { return blas != nullptr && rounding_for(wanted) == Activations::kFloat; }
  bool uses_blas(Mode mode) const {
    return mode.bulk && mode.activations != Activations::kInt8 && uses_blas(mode.activations);
  }
  // The threads to cut a product up for.
  int64_t cuts_for(Mode mode) const { return uses_blas(mode) ? kCutsForBlas : pool.width(); }
};

// This thread's, for attention and the recurrences.
float* mixer_scratch(int64_t floats);

KernelWeight flatten(const MatrixView& matrix);

void cpu_matmul(const Cpu& cpu, ConstRows x, std::span<const Product> products, Mode mode);
void cpu_matmul_by_head(const Cpu& cpu, std::span<const MatrixView> weights, ConstRows x, Rows y, Mode mode);
void cpu_gemm(const Cpu& cpu, ConstRows a, ConstRows b, Rows c, const GemmOptions& options);
void cpu_route(const Cpu& cpu, ConstRows logits, int top_k, bool renormalize, Routing& routing);
void cpu_route_by_sigmoid(const Cpu& cpu, ConstRows logits, int top_k, const SigmoidChoice& choice, Routing& routing);
void cpu_add_experts(const Cpu& cpu, const Experts& experts, const Routing& routing, ConstRows x, Rows y, Mode mode);
void cpu_attention(const Cpu& cpu, const AttentionShape& shape, std::span<const AttentionSlice> slices, ConstRows q,
                   ConstRows k, ConstRows v, Rows out, Mode mode);
// For attending elsewhere: does to the caches what cpu_attention does, and gives the keys and values that the slices
// see, as the caches hold them. Each slice has its rows from the first position that it sees to its last.
void cpu_extend_caches(const Cpu& cpu, const AttentionShape& shape, std::span<const AttentionSlice> slices, ConstRows k,
                       ConstRows v, Rows seen_keys, Rows seen_values, Mode mode);
void cpu_convolve(const Cpu& cpu, ConstRows taps, std::span<const ConvolutionSlice> slices, ConstRows x, Rows out);
void cpu_delta_net(const Cpu& cpu, const DeltaNet& net, std::span<const DeltaSlice> slices, const DeltaInputs& inputs,
                   Rows out);
void cpu_scan(const Cpu& cpu, const StateSpace& space, std::span<const ScanSlice> slices, ConstRows xbc, ConstRows dt,
              Rows out);

}  // namespace bitsmith
