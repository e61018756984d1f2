// The convolution, the DeltaNet and the state space: the operations that carry a state of fixed size along a sequence.
#include "backend/cpu/cpu.h"

namespace bitsmith {

namespace {

// It lasts until this thread's next call.
template <class Slice>
const std::vector<int64_t>& first_rows_of(std::span<const Slice> slices) {
  thread_local std::vector<int64_t> rows;
  rows.assign(1, 0);
  for (const Slice& slice : slices) rows.push_back(rows.back() + slice.length);
  return rows;
}

}  // namespace

float* mixer_scratch(int64_t floats) {
  thread_local AlignedBuffer scratch;
  // Rounded up, so that a growing context does not allocate for every block.
  return scratch.reserve<float>(round_up(floats, 1 << 16));
}

void cpu_convolve(const Cpu& cpu, ConstRows taps, std::span<const ConvolutionSlice> slices, ConstRows x, Rows out) {
  const int64_t kept = taps.rows - 1;
  for (int64_t first = 0; const ConvolutionSlice& slice : slices) {
    const Rows tail(slice.tail, kept, x.cols);
    // Counted from the tail's first row.
    const auto input = [&](int64_t t) { return t < kept ? tail[t] : x[first + t - kept]; };
    cpu.pool.for_each_row(slice.length, x.cols * taps.rows, [&](int64_t t) {
      std::fill_n(out[first + t], x.cols, 0);
      for (int64_t tap = 0; tap <= kept; ++tap)
        cpu.kernels.add_product(taps[tap], input(t + tap), x.cols, out[first + t]);
    });
    for (int64_t t = 0; t < kept && slice.length > slice.drafts; ++t)
      std::copy_n(input(slice.length - slice.drafts + t), x.cols, tail[t]);
    first += slice.length;
  }
}

void cpu_delta_net(const Cpu& cpu, const DeltaNet& net, std::span<const DeltaSlice> slices, const DeltaInputs& inputs,
                   Rows out) {
  const std::vector<int64_t>& first_rows = first_rows_of(slices);
  const int64_t sharing = net.value_heads / net.key_heads, keys = net.key_dim, values = net.value_dim;

  cpu.pool.parallel_for(std::ssize(slices) * net.key_heads, [&](int64_t task, int) {
    const DeltaSlice& slice = slices[task / net.key_heads];
    const int64_t row = first_rows[task / net.key_heads], key_head = task % net.key_heads, head = key_head * sharing;
    cpu.kernels.delta_net(
        {.key_dim = keys,
         .value_dim = values,
         .value_heads = sharing,
         .conv_width = net.conv_width,
         .channels = net.channels(),
         .length = slice.length,
         .drafts = slice.drafts,
         .q_channel = key_head * keys,
         .k_channel = (net.key_heads + key_head) * keys,
         .v_channel = 2 * keys * net.key_heads + head * values,
         .norm_epsilon = net.norm_epsilon,
         .conv = net.conv.data(),
         .norm_gain = net.norm_gain.data(),
         .conv_tail = slice.conv_tail,
         .qkv = inputs.qkv[row],
         .qkv_stride = inputs.qkv.stride,
         .a_log = &net.a_log[head],
         .dt_bias = &net.dt_bias[head],
         .a = inputs.a[row] + head,
         .b = inputs.b[row] + head,
         .z = inputs.z[row] + head * values,
         .a_stride = inputs.a.stride,
         .b_stride = inputs.b.stride,
         .z_stride = inputs.z.stride,
         .state = slice.state + head * keys * values,
         .out = out[row] + head * values,
         .out_stride = out.stride,
         .scratch = mixer_scratch(kDeltaRun * (2 * keys + (sharing + 1) * values + 2) + kWidestStrip * keys),
         .sigmoid_gate = net.sigmoid_gate});
  });
}

void cpu_scan(const Cpu& cpu, const StateSpace& space, std::span<const ScanSlice> slices, ConstRows xbc, ConstRows dt,
              Rows out) {
  // Neighbouring heads stay on one thread, which then reads their state in order.
  constexpr int64_t kTaskHeads = 4;
  const std::vector<int64_t>& first_rows = first_rows_of(slices);
  const int64_t parts = ceil_div(space.heads, kTaskHeads), size = space.state_dim;
  cpu.pool.parallel_for(std::ssize(slices) * parts, [&](int64_t task, int) {
    const ScanSlice& slice = slices[task / parts];
    const int64_t row = first_rows[task / parts], first = task % parts * kTaskHeads;
    for (int64_t head = first; head < std::min<int64_t>(first + kTaskHeads, space.heads); ++head) {
      const float* b = xbc[row] + space.width() + head / (space.heads / space.groups) * size;
      cpu.kernels.scan({.head_dim = space.head_dim,
                        .state_dim = size,
                        .length = slice.length,
                        .drafts = slice.drafts,
                        .a_log = space.a_log[head],
                        .dt_bias = space.dt_bias[head],
                        .skip = space.skip[head],
                        .least_step = space.least_step,
                        .most_step = space.most_step,
                        .x = xbc[row] + head * space.head_dim,
                        .b = b,
                        .c = b + space.groups * size,
                        .dt = dt[row] + head,
                        .stride = xbc.stride,
                        .dt_stride = dt.stride,
                        .state = slice.state + head * space.head_dim * size,
                        .out = out[row] + head * space.head_dim,
                        .out_stride = out.stride,
                        .scratch = mixer_scratch(kWidestStrip * size + 2 * slice.length)});
    }
  });
}

}  // namespace bitsmith
