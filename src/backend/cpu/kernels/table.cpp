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
      .append_kv = append_kv,
      .attend = attend,
      .delta_net = delta_net,
      .rms_norm = rms_norm,
      .swiglu = swiglu,
      .sigmoid_gate = sigmoid_gate,
      .add = add,
      .rope = rope,
      .log_softmax = log_softmax,
  };
  return kTable;
}

}  // namespace bitsmith::BITSMITH_ISA
