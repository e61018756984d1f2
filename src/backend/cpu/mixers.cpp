// Attention, convolution and the DeltaNet: the operations that look along a sequence.
#include "backend/cpu/cpu.h"

namespace bitsmith {

namespace {

static_assert(kKvPositions == KvCache::kBlockPositions);

struct AttentionWork {
  struct Place {
    int64_t first_row, first_block;
  };
  struct Task {
    int64_t slice, first, positions, first_head, heads;
  };
  std::vector<uint8_t*> blocks;
  std::vector<Place> places;  // of each slice
  std::vector<Task> tasks;
};

float* mixer_scratch(int64_t floats) {
  thread_local AlignedBuffer scratch;
  // Rounded up, so that a growing context does not allocate for every block.
  return scratch.reserve<float>(round_up(floats, 1 << 16));
}

}  // namespace

void cpu_attention(const Cpu& cpu, const AttentionShape& shape, std::span<const AttentionSlice> slices, ConstRows q,
                   ConstRows k, ConstRows v, Rows out, Mode mode) {
  if (q.rows == 0) return;
  thread_local AttentionWork storage;
  AttentionWork& work = storage;
  const bool half = mode.activations == Activations::kInt8;
  const int64_t dim = shape.head_dim, values = shape.value_size(), value_stride = round_up(values, 64);
  const int64_t sharing = shape.heads / shape.kv_heads;
  const int64_t head_bytes = kKvPositions * (dim + value_stride) * (half ? 2 : 4);
  // Heads that share keys are kept together, to read them once, unless that would leave threads idle.
  const int64_t heads = ceil_div(sharing, ceil_div(cpu.pool.size(), q.rows * shape.kv_heads));
  const int64_t positions = std::max<int64_t>(1, 48 / heads);

  work.blocks.clear();
  work.places.clear();
  work.tasks.clear();
  for (int64_t index = 0, row = 0; index < std::ssize(slices); row += slices[index++].length) {
    const AttentionSlice& slice = slices[index];
    const int64_t end = slice.position + slice.length;
    slice.cache->prepare(slice.position, end, head_bytes * shape.kv_heads);
    work.places.push_back({row, std::ssize(work.blocks)});
    for (int64_t b = 0; b < ceil_div(end, kKvPositions); ++b) work.blocks.push_back(slice.cache->block(b));
    for (int64_t head = 0, count = 0; head < shape.heads; head += count) {
      count = std::min(heads, sharing - head % sharing);
      // The latest positions take longest, so they start first.
      for (int64_t last = slice.length; last > 0; last -= positions) {
        work.tasks.push_back({index, std::max<int64_t>(0, last - positions), std::min(last, positions), head, count});
      }
    }
  }
  const auto cache_of = [&](int64_t slice, int64_t kv_head) {
    return KvHead{
        work.blocks.data() + work.places[slice].first_block, kv_head * head_bytes, dim, values, value_stride, half};
  };

  cpu.pool.parallel_for(std::ssize(slices) * shape.kv_heads, [&](int64_t task, int) {
    const int64_t index = task / shape.kv_heads, head = task % shape.kv_heads;
    for (int64_t t = 0, row = work.places[index].first_row; t < slices[index].length; ++t, ++row) {
      cpu.kernels.append_kv(cache_of(index, head), slices[index].position + t, k[row] + head * dim,
                            v[row] + head * values);
    }
  });
  cpu.pool.parallel_for(std::ssize(work.tasks), [&](int64_t index, int) {
    const AttentionWork::Task& task = work.tasks[index];
    const int64_t row = work.places[task.slice].first_row + task.first,
                  position = slices[task.slice].position + task.first;
    // Whole blocks behind the window are left out, which keeps each position in its vector lane.
    const int64_t skipped = shape.first_visible(position) / kKvPositions, first = position - skipped * kKvPositions;
    KvHead cache = cache_of(task.slice, task.first_head / sharing);
    cache.blocks += skipped;
    const int64_t score_stride = round_up(first + task.positions, kKvPositions) + 16;
    cpu.kernels.attend({cache, q[row] + task.first_head * dim, out[row] + task.first_head * values, q.stride,
                        out.stride, first, task.positions, task.heads, shape.window, shape.scale,
                        shape.sinks.empty() ? nullptr : &shape.sinks[task.first_head], score_stride,
                        mixer_scratch(task.positions * task.heads * (score_stride + 2 * round_up(dim, 64)))});
  });
  for (const AttentionSlice& slice : slices)
    slice.cache->drop_before(shape.first_visible(slice.position + slice.length));
}

void cpu_convolve(const Cpu& cpu, ConstRows taps, std::span<const ConvolutionSlice> slices, ConstRows x, Rows out) {
  const int64_t kept = taps.rows - 1;
  for (int64_t first = 0; const ConvolutionSlice& slice : slices) {
    const Rows tail(slice.tail, kept, x.cols);
    // Counted from the tail's first row.
    const auto input = [&](int64_t t) { return t < kept ? tail[t] : x[first + t - kept]; };
    cpu.for_each_row(slice.length, x.cols * taps.rows, [&](int64_t t) {
      std::fill_n(out[first + t], x.cols, 0);
      for (int64_t tap = 0; tap <= kept; ++tap)
        cpu.kernels.add_product(taps[tap], input(t + tap), x.cols, out[first + t]);
    });
    for (int64_t t = 0; t < kept && slice.length > 0; ++t) std::copy_n(input(slice.length + t), x.cols, tail[t]);
    first += slice.length;
  }
}

void cpu_delta_net(const Cpu& cpu, const DeltaNet& net, std::span<const DeltaSlice> slices, const DeltaInputs& inputs,
                   Rows out) {
  thread_local std::vector<int64_t> row_storage;
  std::vector<int64_t>& first_rows = row_storage;
  first_rows.assign(1, 0);
  for (const DeltaSlice& slice : slices) first_rows.push_back(first_rows.back() + slice.length);
  const int64_t sharing = net.value_heads / net.key_heads, keys = net.key_dim, values = net.value_dim;

  cpu.pool.parallel_for(std::ssize(slices) * net.key_heads, [&](int64_t task, int) {
    const DeltaSlice& slice = slices[task / net.key_heads];
    const int64_t row = first_rows[task / net.key_heads], key_head = task % net.key_heads, head = key_head * sharing;
    cpu.kernels.delta_net({.key_dim = keys,
                           .value_dim = values,
                           .value_heads = sharing,
                           .conv_width = net.conv_width,
                           .channels = net.channels(),
                           .length = slice.length,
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
                           .scratch = mixer_scratch(kDeltaRun * (2 * keys + (sharing + 1) * values + 2))});
  });
}

}  // namespace bitsmith
