// Mamba-2's recurrence. A head's channels are independent, so a strip of its state, [state_dim, channels], stays in the
// first cache while all rows pass, and one sweep over it both updates it and reads the output.
#include "backend/cpu/kernels/floats.h"

namespace bitsmith::BITSMITH_ISA {

namespace {

template <int kVectors, bool kRagged>
void scan_strip(const ScanBlock& block, const float* steps, int64_t channel, int64_t ragged_width) {
  const int64_t width = kRagged ? ragged_width : kVectors * kLanes, left = kRagged ? ragged_width : kLanes;
  float* const strip = block.state + channel * block.state_dim;
  const float* state = strip;
  for (int64_t t = 0; t < block.length; ++t) {
    const float *x = block.x + t * block.stride + channel, *b = block.b + t * block.stride,
                *c = block.c + t * block.stride;
    const float* ahead = t + 1 < block.length ? nullptr : strip + block.state_dim * width;
    float* updated_state = t < block.length - block.drafts ? strip : block.scratch;
    const VecF decay = splat(steps[2 * t + 1]);
    // Two sums for each vector, since one would wait on itself.
    VecF input[kVectors], result[2][kVectors] = {};
    BITSMITH_UNROLL
    for (int v = 0; v < kVectors; ++v) input[v] = load_some(x + v * kLanes, left) * steps[2 * t];
    const auto advance = [&](int64_t i, int sum) BITSMITH_INLINE_LAMBDA {
      BITSMITH_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int64_t cell = i * width + v * kLanes;
        if (ahead != nullptr && v * kLanes % 16 == 0) __builtin_prefetch(ahead + cell, 0, 2);
        const VecF updated = fma(splat(b[i]), input[v], decay * load_some(state + cell, left));
        store_some(updated_state + cell, updated, left);
        result[sum][v] = fma(updated, splat(c[i]), result[sum][v]);
      }
    };
    for (int64_t i = 0; i + 1 < block.state_dim; i += 2) {
      advance(i, 0);
      advance(i + 1, 1);
    }
    if (block.state_dim % 2 != 0) advance(block.state_dim - 1, 0);
    state = updated_state;
    BITSMITH_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      store_some(block.out + t * block.out_stride + channel + v * kLanes,
                 fma(load_some(x + v * kLanes, left), splat(block.skip), result[0][v] + result[1][v]), left);
    }
  }
}

}  // namespace

void scan(const ScanBlock& block) {
  [[maybe_unused]] const FlushSubnormals flush;
  float* steps = block.scratch + kWidestStrip * block.state_dim;  // each row's Δ, then its decay
  const float rate = __builtin_expf(block.a_log);
  for (int64_t t = 0; t < block.length; ++t) {
    const float step = softplus(block.dt[t * block.dt_stride] + block.dt_bias);
    steps[2 * t] = step < block.least_step ? block.least_step : step > block.most_step ? block.most_step : step;
    steps[2 * t + 1] = __builtin_expf(-rate * steps[2 * t]);
  }
  constexpr int kVectors = kManyRegisters && kLanes < 16 ? 4 : 2;
  for (int64_t channel = 0, width = 0; channel < block.head_dim; channel += width) {
    if (block.head_dim - channel >= kVectors * kLanes) {
      width = kVectors * kLanes;
      scan_strip<kVectors, false>(block, steps, channel, width);
    } else {
      width = smaller(kLanes, block.head_dim - channel);
      scan_strip<1, true>(block, steps, channel, width);
    }
  }
}

}  // namespace bitsmith::BITSMITH_ISA
