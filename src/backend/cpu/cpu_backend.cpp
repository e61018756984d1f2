#include "backend/cpu/cpu_backend.h"

#include "base/error.h"

namespace bitsmith {

namespace {

CpuKernels kernels_for(Isa isa) {
  BITSMITH_CHECK(isa_supported(isa));
  CpuKernels kernels = cpu_kernels(isa);
#if defined(__x86_64__)
  if (has_vnni(isa)) {
    kernels.int8_prompt = avx512_vnni::int8_prompt;
    kernels.int8_decode = avx512_vnni::int8_decode;
    kernels.attend_integers = avx512_vnni::attend_integers;
    kernels.integer_products = avx512_vnni::integer_products;
  }
  if (isa == Isa::kAvx512Bf16) {
    kernels.bf16_prompt = avx512_bf16::bf16_prompt;
    kernels.bf16_gemm = avx512_bf16::bf16_gemm;
  }
  if (isa == Isa::kAvx512Amx) {
    kernels.bf16_prompt = avx512_amx::bf16_prompt;
    kernels.bf16_gemm = avx512_amx::bf16_gemm;
  }
#elif defined(__aarch64__)
  if (isa == Isa::kNeonI8mm) kernels.int8_prompt = neon_i8mm::int8_prompt;
#endif
  return kernels;
}

}  // namespace

CpuBackend::CpuBackend(Isa isa, ThreadPool& pool, Sgemm blas)
    : cpu_{kernels_for(isa), pool, blas, isa == Isa::kAvx512Amx}, isa_(isa) {}

void CpuBackend::decode(const MatrixView& weight, int64_t first_row, Rows out) {
  BITSMITH_CHECK(out.cols == weight.cols && first_row + out.rows <= weight.rows);
  if (weight.is_foreign()) {
    // In bands, since a transposed matrix is read whole for any number of rows.
    constexpr int64_t kBand = 128;
    return cpu_.pool.for_each_row(ceil_div(out.rows, kBand), kBand * out.cols, [&](int64_t band) {
      const int64_t first = band * kBand;
      decode_rows(weight, first_row + first, out.slice_rows(first, std::min(kBand, out.rows - first)));
    });
  }
  const KernelWeight flat = flatten(weight);
  for_each_row(out, [&](int64_t r) { cpu_.kernels.decode(flat, first_row + r, 0, out.cols, out[r]); });
}

void CpuBackend::matmul(ConstRows x, std::span<const Product> products, Mode mode) {
  cpu_matmul(cpu_, x, products, mode);
}

void CpuBackend::matmul_by_head(std::span<const MatrixView> weights, ConstRows x, Rows y, Mode mode) {
  cpu_matmul_by_head(cpu_, weights, x, y, mode);
}

void CpuBackend::gemm(ConstRows a, ConstRows b, Rows c, const GemmOptions& options) {
  cpu_gemm(cpu_, a, b, c, options);
}

void CpuBackend::route(ConstRows logits, int top_k, bool renormalize, Routing& routing) {
  cpu_route(cpu_, logits, top_k, renormalize, routing);
}

void CpuBackend::route_by_sigmoid(ConstRows logits, int top_k, const SigmoidChoice& choice, Routing& routing) {
  cpu_route_by_sigmoid(cpu_, logits, top_k, choice, routing);
}

void CpuBackend::add_experts(const Experts& experts, const Routing& routing, ConstRows x, Rows y, Mode mode) {
  cpu_add_experts(cpu_, experts, routing, x, y, mode);
}

void CpuBackend::rms_norm(ConstRows x, std::span<const float> gain, float epsilon, Rows y) {
  const int64_t width = std::ssize(gain);
  for_each_row(x, [&](int64_t r) {
    for (int64_t c = 0; c < x.cols; c += width) cpu_.kernels.rms_norm(x[r] + c, gain.data(), epsilon, width, y[r] + c);
  });
}

void CpuBackend::glu(Nonlinearity f, Rows gate, ConstRows up) {
  for_each_row(gate, [&](int64_t r) { cpu_.kernels.glu(f, gate[r], up.rows > 0 ? up[r] : nullptr, 1, gate.cols); });
}

void CpuBackend::sigmoid_gate(Rows x, ConstRows gate) {
  for_each_row(x, [&](int64_t r) { cpu_.kernels.sigmoid_gate(x[r], gate[r], gate.cols == 1, x.cols); });
}

void CpuBackend::add(ConstRows x, Rows y) {
  for_each_row(y, [&](int64_t r) { cpu_.kernels.add(x[r], y.cols, y[r]); });
}

void CpuBackend::multiply(ConstRows x, Rows y) {
  for_each_row(y, [&](int64_t r) { cpu_.kernels.multiply(x[r], y.cols, y[r]); });
}

void CpuBackend::soft_cap(Rows x, float cap) {
  for_each_row(x, [&](int64_t r) { cpu_.kernels.soft_cap(x[r], cap, x.cols); });
}

void CpuBackend::gather_columns(ConstRows x, std::span<const int32_t> order, Rows y) {
  for_each_row(y, [&](int64_t r) { std::ranges::transform(order, y[r], [&](int32_t c) { return x[r][c]; }); });
}

void CpuBackend::copy(ConstRows x, Rows y) {
  for_each_row(y, [&](int64_t r) { std::copy_n(x[r], y.cols, y[r]); });
}

void CpuBackend::scale(Rows x, float factor) {
  for_each_row(x, [&](int64_t r) { cpu_.kernels.scale(x[r], factor, x.cols); });
}

void CpuBackend::fill(Rows x, float value) {
  for_each_row(x, [&](int64_t r) { fill_rows(x.slice_rows(r, 1), value); });
}

void CpuBackend::rope(Rows x, int head_dim, ConstRows turns) {
  for_each_row(x, [&](int64_t r) {
    for (int64_t c = 0; c < x.cols; c += head_dim) cpu_.kernels.rope(x[r] + c, turns[r], turns.cols / 2);
  });
}

void CpuBackend::attention(const AttentionShape& shape, std::span<const AttentionSlice> slices, ConstRows q,
                           ConstRows k, ConstRows v, Rows out, Mode mode) {
  cpu_attention(cpu_, shape, slices, q, k, v, out, mode);
}

void CpuBackend::convolve(ConstRows taps, std::span<const ConvolutionSlice> slices, ConstRows x, Rows out) {
  cpu_convolve(cpu_, taps, slices, x, out);
}

void CpuBackend::delta_net(const DeltaNet& net, std::span<const DeltaSlice> slices, const DeltaInputs& inputs,
                           Rows out) {
  cpu_delta_net(cpu_, net, slices, inputs, out);
}

void CpuBackend::scan(const StateSpace& space, std::span<const ScanSlice> slices, ConstRows xbc, ConstRows dt,
                      Rows out) {
  cpu_scan(cpu_, space, slices, xbc, dt, out);
}

}  // namespace bitsmith
