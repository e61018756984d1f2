// Operations on one row of floats.
#include "backend/cpu/kernels/floats.h"

namespace bitsmith::BITSMITH_ISA {

void rms_norm(const float* x, const float* gain, float epsilon, int64_t count, float* y) {
  const float scale = 1 / __builtin_sqrtf(sum_of_squares(x, count) / static_cast<float>(count) + epsilon);
  for_each_vector(count, [&](int64_t i, int64_t left) BITSMITH_INLINE_LAMBDA {
    store_some(y + i, load_some(x + i, left) * scale * load_some(gain + i, left), left);
  });
}

void glu(Nonlinearity f, float* gate, const float* up, float factor, int64_t count) {
  if (f == Nonlinearity::kClampedSwiglu) {
    return for_each_vector(count, [&](int64_t i, int64_t left) BITSMITH_INLINE_LAMBDA {
      const VecF x = min(splat(kSwigluLimit), load_some(gate + i, left));
      const VecF u = min(splat(kSwigluLimit), max(splat(-kSwigluLimit), load_some(up + i, left)));
      store_some(gate + i, x * sigmoid(kSwigluSlope * x) * (u + 1.F) * factor, left);
    });
  }
  for_each_vector(count, [&](int64_t i, int64_t left) BITSMITH_INLINE_LAMBDA {
    const VecF x = load_some(gate + i, left);
    const VecF y = f == Nonlinearity::kSilu       ? silu(x)
                   : f == Nonlinearity::kGeluTanh ? gelu_tanh(x)
                                                  : x * max(VecF{}, x);
    store_some(gate + i, (up != nullptr ? y * load_some(up + i, left) : y) * factor, left);
  });
}

void sigmoid_gate(float* x, const float* gate, bool one_gate, int64_t count) {
  if (one_gate) return copy_scaled(x, sigmoid(splat(*gate))[0], count, x);
  for_each_vector(count, [&](int64_t i, int64_t left) BITSMITH_INLINE_LAMBDA {
    store_some(x + i, load_some(x + i, left) * sigmoid(load_some(gate + i, left)), left);
  });
}

void add(const float* x, int64_t count, float* y) {
  for_each_vector(count, [&](int64_t i, int64_t left) BITSMITH_INLINE_LAMBDA {
    store_some(y + i, load_some(x + i, left) + load_some(y + i, left), left);
  });
}

void add_scaled(const float* x, float factor, int64_t count, float* y) {
  for_each_vector(count, [&](int64_t i, int64_t left) BITSMITH_INLINE_LAMBDA {
    store_some(y + i, fma(load_some(x + i, left), splat(factor), load_some(y + i, left)), left);
  });
}

void add_product(const float* a, const float* b, int64_t count, float* y) {
  for_each_vector(count, [&](int64_t i, int64_t left) BITSMITH_INLINE_LAMBDA {
    store_some(y + i, fma(load_some(a + i, left), load_some(b + i, left), load_some(y + i, left)), left);
  });
}

void multiply_row(const float* x, int64_t count, float* y) {
  for_each_vector(count, [&](int64_t i, int64_t left) BITSMITH_INLINE_LAMBDA {
    store_some(y + i, load_some(x + i, left) * load_some(y + i, left), left);
  });
}

void soft_cap(float* x, float cap, int64_t count) {
  for_each_vector(count, [&](int64_t i, int64_t left) BITSMITH_INLINE_LAMBDA {
    const VecF value = load_some(x + i, left), fall = exp(abs(value) * (-2 / cap));
    const VecF size = cap * (1.F - fall) / (1.F + fall);
    store_some(x + i, value < 0.F ? -size : size, left);
  });
}

void scale_row(float* x, float factor, int64_t count) { copy_scaled(x, factor, count, x); }

void rope(float* x, const float* turns, int64_t pairs) {
  for_each_vector(pairs, [&](int64_t i, int64_t left) BITSMITH_INLINE_LAMBDA {
    const VecF u = load_some(x + i, left), v = load_some(x + pairs + i, left);
    const VecF cosines = load_some(turns + i, left), sines = load_some(turns + pairs + i, left);
    store_some(x + i, u * cosines - v * sines, left);
    store_some(x + pairs + i, v * cosines + u * sines, left);
  });
}

}  // namespace bitsmith::BITSMITH_ISA
