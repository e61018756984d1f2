#pragma once

#include "backend/cpu/cpu.h"
#include "base/isa.h"

namespace bitsmith {

// The tuned kernels of one instruction set, which the processor must support.
class CpuBackend : public Backend {
 public:
  CpuBackend(Isa isa, ThreadPool& pool, Sgemm blas = nullptr);

  std::string_view name() const override { return isa_name(isa_); }
  ThreadPool& pool() const override { return cpu_.pool; }
  bool has_bf16_products() const override { return cpu_.kernels.bf16_gemm != nullptr; }
  int cuts_for_gemm() const override { return cpu_.blas != nullptr ? kCutsForBlas : pool().width(); }

  using Backend::matmul;
  void decode(const MatrixView& weight, int64_t first_row, Rows out) override;
  void matmul(ConstRows x, std::span<const Product> products, Mode mode) override;
  void matmul_by_head(std::span<const MatrixView> weights, ConstRows x, Rows y, Mode mode) override;
  void gemm(ConstRows a, ConstRows b, Rows c, const GemmOptions& options) override;
  void route(ConstRows logits, int top_k, bool renormalize, Routing& routing) override;
  void route_by_sigmoid(ConstRows logits, int top_k, const SigmoidChoice& choice, Routing& routing) override;
  void add_experts(const Experts& experts, const Routing& routing, ConstRows x, Rows y, Mode mode) override;
  void rms_norm(ConstRows x, std::span<const float> gain, float epsilon, Rows y) override;
  void glu(Nonlinearity f, Rows gate, ConstRows up) override;
  void sigmoid_gate(Rows x, ConstRows gate) override;
  void add(ConstRows x, Rows y) override;
  void multiply(ConstRows x, Rows y) override;
  void soft_cap(Rows x, float cap) override;
  void gather_columns(ConstRows x, std::span<const int32_t> order, Rows y) override;
  void copy(ConstRows x, Rows y) override;
  void scale(Rows x, float factor) override;
  void fill(Rows x, float value) override;
  void rope(Rows x, int head_dim, ConstRows turns) override;
  void attention(const AttentionShape& shape, std::span<const AttentionSlice> slices, ConstRows q, ConstRows k,
                 ConstRows v, Rows out, Mode mode) override;
  void convolve(ConstRows taps, std::span<const ConvolutionSlice> slices, ConstRows x, Rows out) override;
  void delta_net(const DeltaNet& net, std::span<const DeltaSlice> slices, const DeltaInputs& inputs, Rows out) override;
  void scan(const StateSpace& space, std::span<const ScanSlice> slices, ConstRows xbc, ConstRows dt, Rows out) override;

 protected:
  Cpu cpu_;

 private:
  void for_each_row(ConstRows shape, FunctionRef<void(int64_t)> body) const {
    cpu_.pool.for_each_row(shape.rows, shape.cols, body);
  }

  Isa isa_;
};

}  // namespace bitsmith
