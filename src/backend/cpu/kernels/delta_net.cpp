// The convolution, the gated delta rule and the gated norm, fused over short runs of tokens.
#include "backend/constants.h"
#include "backend/cpu/kernels/floats.h"

namespace bitsmith::BITSMITH_ISA {

namespace {

// A run's rows after the convolution, and one value head's gates and outputs.
struct DeltaRun {
  int64_t length, first_draft;
  float *q, *k, *v, *out, *decays, *betas;
  float* spare_strip;  // where drafts advance the state
};

// The input of row t; negative rows are in the tail.
BITSMITH_INLINE const float* conv_input(const DeltaBlock& block, int64_t t) {
  return t >= 0 ? block.qkv + t * block.qkv_stride : block.conv_tail + (t + block.conv_width - 1) * block.channels;
}

void convolve(const DeltaBlock& block, int64_t t, int64_t channel, int64_t count, float* out) {
  const float* ahead = conv_input(block, smaller(t + 4, block.length - 1)) + channel;
  for_each_vector(count, [&](int64_t i, int64_t left) BITSMITH_INLINE_LAMBDA {
    __builtin_prefetch(ahead + i);
    VecF sum{};
    for (int64_t tap = 0; tap < block.conv_width; ++tap) {
      const float* input = conv_input(block, t + tap + 1 - block.conv_width) + channel;
      sum = fma(load_some(block.conv + tap * block.channels + channel + i, left), load_some(input + i, left), sum);
    }
    store_some(out + i, silu(sum), left);
  });
}

void keep_tail(const DeltaBlock& block, int64_t channel, int64_t count) {
  const int64_t kept = block.conv_width - 1;
  for (int64_t row = 0; row < kept; ++row) {
    copy_scaled(conv_input(block, block.length - block.drafts - kept + row) + channel, 1, count,
                block.conv_tail + row * block.channels + channel);
  }
}

void scale_to_length(float* x, int64_t count, float length) {
  copy_scaled(x, length / __builtin_sqrtf(sum_of_squares(x, count) + kDeltaUnitEpsilon), count, x);
}

// Columns of the state are independent, so a strip of them, [key_dim, width], stays in the first cache for the run.
// One pass over it updates it, reads the output and recalls the next key.
template <int kVectors, bool kRagged>
void advance_strip(const DeltaBlock& block, const DeltaRun& run, const float* values, float* out, float* strip,
                   int64_t ragged_width) {
  const int64_t width = kRagged ? ragged_width : kVectors * kLanes, left = kRagged ? ragged_width : kLanes;
  const int64_t keys = block.key_dim;
  const float* state = strip;
  VecF recalled[kVectors] = {};
  for (int64_t i = 0; i < keys; ++i) {
    BITSMITH_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      recalled[v] = fma(load_some(state + i * width + v * kLanes, left), splat(run.k[i]), recalled[v]);
    }
  }
  for (int64_t t = 0; t < run.length; ++t, values += block.value_heads * block.value_dim, out += block.value_dim) {
    const float *q = run.q + t * keys, *k = run.k + t * keys, *next_k = t + 1 < run.length ? k + keys : k;

    float* updated_state = t < run.first_draft ? strip : run.spare_strip;
    const VecF decay = splat(run.decays[t]);
    VecF correction[kVectors], result[kVectors] = {};
    BITSMITH_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      correction[v] = run.betas[t] * (load_some(values + v * kLanes, left) - decay * recalled[v]);
      recalled[v] = VecF{};
    }
    const auto pass = [&](auto fetches) BITSMITH_INLINE_LAMBDA {
      for (int64_t i = 0; i < keys; ++i) {
        const VecF key = splat(k[i]), query = splat(q[i]), next_key = splat(next_k[i]);
        BITSMITH_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const int64_t cell = i * width + v * kLanes;
          if (fetches.value && v * kLanes % 16 == 0) __builtin_prefetch(strip + keys * width + cell, 0, 2);
          const VecF updated = fma(key, correction[v], decay * load_some(state + cell, left));
          store_some(updated_state + cell, updated, left);
          result[v] = fma(updated, query, result[v]);
          recalled[v] = fma(updated, next_key, recalled[v]);
        }
      }
    };
    // The last pass of a run has time to fetch the next strip.
    t + 1 < run.length ? pass(Constant<0>{}) : pass(Constant<1>{});
    state = updated_state;
    BITSMITH_UNROLL
    for (int v = 0; v < kVectors; ++v) store_some(out + v * kLanes, result[v], left);
  }
}

void advance_head(const DeltaBlock& block, const DeltaRun& run, int64_t first_row, int64_t head) {
  const int64_t dim = block.value_dim;
  const float rate = __builtin_expf(block.a_log[head]);
  for (int64_t t = 0; t < run.length; ++t) {
    const int64_t row = first_row + t;
    const float step = block.a[row * block.a_stride + head] + block.dt_bias[head];
    run.decays[t] = __builtin_expf(-rate * softplus(step));
    run.betas[t] = 1 / (1 + __builtin_expf(-block.b[row * block.b_stride + head]));
    for (int64_t i = 0; i < dim; i += 16) __builtin_prefetch(block.z + row * block.z_stride + head * dim + i, 0, 2);
  }
  // At most 32 columns, so that a strip of 128 keys takes half of a small first cache.
  constexpr int kVectors = kLanes == 16 ? 2 : 4;
  for (int64_t col = 0, width = 0; col < dim; col += width) {
    float* strip = block.state + (head * dim + col) * block.key_dim;
    const float* values = run.v + head * dim + col;
    if (dim - col >= kVectors * kLanes) {
      width = kVectors * kLanes;
      advance_strip<kVectors, false>(block, run, values, run.out + col, strip, width);
    } else {
      width = smaller(kLanes, dim - col);
      advance_strip<1, true>(block, run, values, run.out + col, strip, width);
    }
  }
  for (int64_t t = 0; t < run.length; ++t) {
    float* result = run.out + t * dim;
    const float* z = block.z + (first_row + t) * block.z_stride + head * dim;
    float* out = block.out + (first_row + t) * block.out_stride + head * dim;
    rms_norm(result, block.norm_gain, block.norm_epsilon, dim, result);
    for_each_vector(dim, [&](int64_t i, int64_t left) BITSMITH_INLINE_LAMBDA {
      const VecF gate = load_some(z + i, left);
      store_some(out + i, load_some(result + i, left) * (block.sigmoid_gate ? sigmoid(gate) : silu(gate)), left);
    });
  }
}

}  // namespace

void delta_net(const DeltaBlock& block) {
  [[maybe_unused]] const FlushSubnormals flush;
  const int64_t keys = block.key_dim, values = block.value_heads * block.value_dim;
  DeltaRun run{};
  run.q = block.scratch;
  run.k = run.q + kDeltaRun * keys;
  run.v = run.k + kDeltaRun * keys;
  run.out = run.v + kDeltaRun * values;
  run.decays = run.out + kDeltaRun * block.value_dim;
  run.betas = run.decays + kDeltaRun;
  run.spare_strip = run.betas + kDeltaRun;
  // The first run is the short one, so that all drafts are in the last.
  for (int64_t first = 0; first < block.length; first += run.length) {
    run.length = (block.length - first - 1) % kDeltaRun + 1;
    run.first_draft = block.length - block.drafts - first;
    for (int64_t t = 0; t < run.length; ++t) {
      convolve(block, first + t, block.q_channel, keys, run.q + t * keys);
      convolve(block, first + t, block.k_channel, keys, run.k + t * keys);
      convolve(block, first + t, block.v_channel, values, run.v + t * values);
      scale_to_length(run.q + t * keys, keys, 1 / __builtin_sqrtf(static_cast<float>(keys)));
      scale_to_length(run.k + t * keys, keys, 1);
    }
    for (int64_t head = 0; head < block.value_heads; ++head) advance_head(block, run, first, head);
  }
  keep_tail(block, block.q_channel, keys);
  keep_tail(block, block.k_channel, keys);
  keep_tail(block, block.v_channel, values);
}

}  // namespace bitsmith::BITSMITH_ISA
