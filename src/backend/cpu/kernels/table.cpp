#include "backend/cpu/kernels/kernels.h"

namespace bitsmith::BITSMITH_ISA {

const CpuKernels& cpu_kernels() {
  static constexpr CpuKernels kTable{
      .decode = decode,
      .quantize = quantize,
      .float_prompt = float_prompt,
      .float_decode = float_decode,
      .int8_prompt = int8_prompt,
      .int8_decode = int8_decode,
      .gemm = gemm,
      .integer_products = integer_products,
      .bf16_prompt = nullptr,
      .bf16_gemm = nullptr,
      .append_kv = append_kv,
      .attend = attend,
      .append_integer_kv = append_integer_kv,
      .attend_integers = attend_integers,
      .merge_segments = merge_segments,
      .delta_net = delta_net,
      .scan = scan,
      .rms_norm = rms_norm,
      .glu = glu,
      .sigmoid_gate = sigmoid_gate,
      .add = add,
      .add_scaled = add_scaled,
      .add_product = add_product,
      .multiply = multiply_row,
      .soft_cap = soft_cap,
      .scale = scale_row,
      .rope = rope,
  };
  return kTable;
}

}  // namespace bitsmith::BITSMITH_ISA
