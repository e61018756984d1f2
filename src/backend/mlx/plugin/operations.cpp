// The graphs of the operations, all in float32 and from MLX's built-in functions, so that every device runs the same.
#include <algorithm>

#include "backend/mlx/plugin/session.h"

namespace bitsmith::plugin {

namespace {

mx::array as_floats(const Array* array, mx::Stream s) { return mx::astype(array->value, mx::float32, s); }

mx::array rows_of(const mx::array& all, int first, int end, mx::Stream s) {
  mx::Shape start(all.ndim(), 0), stop = all.shape();
  start[0] = first;
  stop[0] = end;
  return mx::slice(all, start, stop, s);
}

// MLX's products with affine codes spare the copy as floats, which pays for few rows. With CUDA they are slow in
// float32, and gather at most 65,535 rows.
bool multiplies_codes(const Weights& weights, const mx::array& x, mx::Stream s) {
  constexpr int kRowsThatRepayFloats = 512;
  const bool on_cuda = s.device == mx::Device::gpu && !mx::metal::is_available();
  return weights.biases != nullptr && !on_cuda && x.shape(0) / weights.values->value.shape(0) < kRowsThatRepayFloats;
}

// [count, cols, rows]
mx::array transposed_floats(const Weights& weights, mx::Stream s) {
  if (weights.biases != nullptr) {
    const mx::array all =
        mx::dequantize(weights.values->value, as_floats(weights.scales, s), as_floats(weights.biases, s), weights.group,
                       weights.bits, "affine", std::nullopt, mx::float32, s);
    return mx::swapaxes(all, 1, 2, s);
  }
  if (weights.scales == nullptr) return mx::swapaxes(as_floats(weights.values, s), 1, 2, s);
  const mx::array groups =
      mx::unflatten(mx::from_fp8(weights.values->value, mx::float32, s), 2, {-1, weights.group}, s);
  const mx::array scaled = mx::multiply(groups, mx::expand_dims(weights.scales->value, -1, s), s);
  return mx::swapaxes(mx::flatten(scaled, 2, 3, s), 1, 2, s);
}

mx::array product(const Session& session, const Array* a, bool transpose_a, const Array* b, bool transpose_b,
                  const Array* sum) {
  const mx::Stream s = session.stream;
  const mx::array left = transpose_a ? mx::transpose(a->value, s) : a->value;
  const mx::array right = transpose_b ? mx::transpose(b->value, s) : b->value;
  return sum != nullptr ? mx::addmm(sum->value, left, right, 1, 1, s) : mx::matmul(left, right, s);
}

mx::array project(const Session& session, const Array* x, const Weights* weights) {
  const mx::Stream s = session.stream;
  const auto only = [&](const mx::array& stack) { return mx::squeeze(stack, 0, s); };
  if (!multiplies_codes(*weights, x->value, s)) return mx::matmul(x->value, only(transposed_floats(*weights, s)), s);
  return mx::quantized_matmul(x->value, only(weights->values->value), only(as_floats(weights->scales, s)),
                              only(as_floats(weights->biases, s)), true, weights->group, weights->bits, "affine", s);
}

// `x` is [picks, 1, cols]. It is computed at once, so that only one stack at a time is held as floats.
mx::array project_picks(const Session& session, const mx::array& x, const mx::array& experts, const Weights& weights,
                        const Array* bias) {
  const mx::Stream s = session.stream;
  mx::array y =
      !multiplies_codes(weights, x, s)
          ? mx::gather_mm(x, transposed_floats(weights, s), std::nullopt, experts, true, s)
          : mx::gather_qmm(x, weights.values->value, as_floats(weights.scales, s), as_floats(weights.biases, s),
                           std::nullopt, experts, true, weights.group, weights.bits, "affine", std::nullopt, true, s);
  if (bias != nullptr) y = mx::add(y, mx::expand_dims(mx::take(bias->value, experts, 0, s), 1, s), s);
  return session.evaluate(y);
}

// As Backend::glu.
mx::array glu(Nonlinearity f, mx::array gate, std::optional<mx::array> up, mx::Stream s) {
  const auto times = [&](float factor, const mx::array& x) { return mx::multiply(mx::array(factor), x, s); };
  mx::array opening = gate;
  if (f == Nonlinearity::kGeluTanh) {
    opening = mx::multiply(gate, mx::add(mx::array(kGeluLinear), times(kGeluCubic, mx::square(gate, s)), s), s);
  } else if (f == Nonlinearity::kClampedSwiglu) {
    gate = mx::minimum(gate, mx::array(kSwigluLimit), s);
    opening = times(kSwigluSlope, gate);
    up = mx::add(mx::clip(up.value(), mx::array(-kSwigluLimit), mx::array(kSwigluLimit), s), mx::array(1.F), s);
  }
  opening = f == Nonlinearity::kReluSquared ? mx::maximum(gate, mx::array(0.F), s) : mx::sigmoid(opening, s);
  const mx::array activated = mx::multiply(gate, opening, s);
  return up ? mx::multiply(activated, *up, s) : activated;
}

mx::array expert_hidden(const Session& session, const ExpertCall& call) {
  const mx::Stream s = session.stream;
  const mx::array x = mx::expand_dims(mx::take(call.x->value, call.rows->value, 0, s), 1, s);
  std::optional<mx::array> up;
  if (call.up.values != nullptr) up = project_picks(session, x, call.experts->value, call.up, call.up_bias);
  return glu(call.nonlinearity, project_picks(session, x, call.experts->value, call.gate, call.gate_bias), up, s);
}

mx::array experts(const Session& session, const ExpertCall* call, const Array* sum) {
  const mx::Stream s = session.stream;
  mx::array picks =
      project_picks(session, expert_hidden(session, *call), call->experts->value, call->down, call->down_bias);
  picks = mx::multiply(mx::squeeze(picks, 1, s), mx::expand_dims(call->shares->value, 1, s), s);
  if (call->places->value.size() > call->rows->value.size()) {
    picks = mx::concatenate({picks, mx::zeros({1, picks.shape(1)}, mx::float32, s)}, 0, s);
  }
  // Gathering keeps the order of each sum fixed, which scattering on a GPU would not.
  const mx::array y = mx::sum(mx::take(picks, call->places->value, 0, s), 1, false, s);
  return sum != nullptr ? mx::add(sum->value, y, s) : y;
}

// `length` queries from `first_query` on. The last of them lies at the last of the keys first_key…end_key−1.
mx::array attend_block(const AttentionCall& call, int first_query, int length, int first_key, int end_key,
                       mx::Stream s) {
  const auto by_head = [&](const Array* all, int first, int end) {
    return mx::expand_dims(mx::swapaxes(rows_of(all->value, first, end, s), 0, 1, s), 0, s);
  };
  std::optional<mx::array> mask, sinks;
  if (const int keys = end_key - first_key; call.window > 0 && keys > call.window) {
    const mx::array distance =
        mx::subtract(mx::expand_dims(mx::arange(keys - length, keys, s), 1, s), mx::arange(keys, s), s);
    mask =
        mx::logical_and(mx::greater_equal(distance, mx::array(0), s), mx::less(distance, mx::array(call.window), s), s);
  }
  if (call.sinks != nullptr) sinks = call.sinks->value;
  const mx::array mixed = mx::fast::scaled_dot_product_attention(
      by_head(call.q, first_query, first_query + length), by_head(call.k, first_key, end_key),
      by_head(call.v, first_key, end_key), call.scale, -1, mask ? "array" : "causal", mask, sinks, false, s);
  return mx::swapaxes(mx::squeeze(mixed, 0, s), 0, 1, s);
}

mx::array attend(const Session& session, const AttentionCall* call) {
  // For head sizes that MLX has no fused kernel for, it holds all the scores.
  constexpr int64_t kMostScores = 1 << 25;
  const int64_t heads = call->q->value.shape(1);
  std::vector<mx::array> blocks;
  int64_t waiting_scores = 0;
  for (int i = 0, queries = 0, keys = 0; i < call->count; ++i) {
    const auto [past, length] = call->sequences[i];
    const auto most = static_cast<int>(std::max<int64_t>(kMostScores / heads / (past + length), 1));
    for (int first = 0; first < length; first += most) {
      const int count = std::min(most, length - first), end = past + first + count;
      const int start = call->window > 0 ? std::max(past + first + 1 - call->window, 0) : 0;
      blocks.push_back(attend_block(*call, queries + first, count, keys + start, keys + end, session.stream));
      waiting_scores += heads * count * (end - start);
      if (waiting_scores < kMostScores / 2) continue;
      mx::eval(blocks);
      waiting_scores = 0;
    }
    queries += length;
    keys += past + length;
  }
  return mx::concatenate(blocks, 0, session.stream);
}

mx::array hessians(const Session& session, const Array* x, const Array* rows, const Array* factors,
                   const Array* segments) {
  const mx::Stream s = session.stream;
  const mx::array weighted =
      mx::multiply(mx::take(x->value, rows->value, 0, s), mx::expand_dims(factors->value, 1, s), s);
  return mx::segmented_mm(mx::transpose(weighted, s), weighted, segments->value, s);
}

template <auto kGraph, class... Arguments>
Array* computed(const Target* target, Arguments... arguments) {
  return guarded([&] {
    const Session session(*target);
    return session.finish(kGraph(session, arguments...));
  });
}

}  // namespace

void add_operations(Api& api) {
  api.product = computed<product>;
  api.project = computed<project>;
  api.experts = computed<experts>;
  api.attend = computed<attend>;
  api.hessians = computed<hessians>;
}

}  // namespace bitsmith::plugin
