#pragma once

#include <algorithm>

#include "backend/backend.h"
#include "backend/cpu/kernel_table.h"

// The operations of the CPU back end: each cuts its work into blocks for the kernels.
// Scratch is kept for each thread, so they may run inside pool tasks and allocate nothing once warm.
namespace bitsmith {

struct Cpu {
  CpuKernels kernels;
  ThreadPool& pool;

  // Calls body(row) for every row, on the pool if there is enough work to pay for the hand-off.
  template <class Body>
  void for_each_row(int64_t rows, int64_t cols, const Body& body) const {
    const int64_t run = std::max<int64_t>(1, 32'768 / std::max<int64_t>(cols, 1));
    pool.parallel_for(ceil_div(rows, run), [&](int64_t task, int) {
      for (int64_t row = task * run; row < std::min(rows, (task + 1) * run); ++row) body(row);
    });
  }
};

KernelWeight flatten(const MatrixView& matrix);

void cpu_matmul(const Cpu& cpu, ConstRows x, std::span<const Product> products, Mode mode);
void cpu_matmul_by_head(const Cpu& cpu, std::span<const MatrixView> weights, ConstRows x, Rows y, Mode mode);
void cpu_gemm(const Cpu& cpu, ConstRows a, ConstRows b, Rows c, const GemmOptions& options);
void cpu_route(const Cpu& cpu, ConstRows logits, int top_k, bool renormalize, Routing& routing);
void cpu_route_by_sigmoid(const Cpu& cpu, ConstRows logits, int top_k, const SigmoidChoice& choice, Routing& routing);
void cpu_add_experts(const Cpu& cpu, const Experts& experts, const Routing& routing, ConstRows x, Rows y, Mode mode);
void cpu_attention(const Cpu& cpu, const AttentionShape& shape, std::span<const AttentionSlice> slices, ConstRows q,
                   ConstRows k, ConstRows v, Rows out, Mode mode);
void cpu_convolve(const Cpu& cpu, ConstRows taps, std::span<const ConvolutionSlice> slices, ConstRows x, Rows out);
void cpu_delta_net(const Cpu& cpu, const DeltaNet& net, std::span<const DeltaSlice> slices, const DeltaInputs& inputs,
                   Rows out);

}  // namespace bitsmith
