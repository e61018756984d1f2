#include "backend/cpu/cpu.h"

namespace bitsmith {

namespace {

static_assert(kKvPositions == KvCache::kBlockPositions);

// Some positions of one slice, with some of the heads that share a key.
struct AttentionTask {
  int64_t slice, first, positions, first_head, heads;
  int64_t segments;
  int64_t first_partial = 0;
};

struct AttentionWork {
  struct Place {
    int64_t first_row, first_block;
  };
  struct Append {
    int64_t slice, first, end;
  };
  std::vector<uint8_t*> blocks;
  std::vector<Place> places;  // of each slice
  std::vector<Append> appends;
  std::vector<AttentionTask> tasks;
  AlignedBuffer partials;
};

KvHead head_layout(const AttentionShape& shape, int bits) {
  const int64_t dim = shape.head_dim, stride = round_up(shape.value_size(), kKvStrip);
  const int64_t channel_bytes = kKvPositions * bits / 8,
                key_bytes = round_up(dim, bits == 32 ? 1 : kKvDepthStep) * channel_bytes;
  return {nullptr, 0, dim, shape.value_size(), stride, bits, key_bytes, key_bytes + stride * channel_bytes};
}

int64_t head_bytes(const KvHead& head) {
  const int64_t strips = head.bits == 32 ? 0 : ceil_div(head.head_dim, kKvStrip) + head.value_stride / kKvStrip;
  return head.scales_offset + strips * kKvPositions * int64_t{sizeof(float)};
}

// The inverse of append_kv and append_integer_kv.
template <class Entry>
void read_kv(const KvHead& cache, int64_t position, float* key, float* value) {
  const uint8_t* head = cache.blocks[position / kKvPositions] + cache.offset;
  const auto *keys = reinterpret_cast<const Entry*>(head),
             *values = reinterpret_cast<const Entry*>(head + cache.values_offset);
  const int64_t place = position % kKvPositions;
  if constexpr (std::is_same_v<Entry, float>) {
    for (int64_t i = 0; i < cache.head_dim; ++i) key[i] = keys[i * kKvPositions + place];
    std::copy_n(values + place * cache.value_stride, cache.value_dim, value);
  } else {
    const float* scales = reinterpret_cast<const float*>(head + cache.scales_offset) + place;
    for (int64_t i = 0; i < cache.head_dim; ++i) {
      const int64_t strip = i / kKvStrip,
                    entry = place_in_square(i % kKvStrip, place, key_depth(cache.head_dim, strip));
      key[i] = scales[strip * kKvPositions] * keys[strip * kKvStrip * kKvPositions + entry];
    }
    scales += ceil_div(cache.head_dim, kKvStrip) * kKvPositions;
    for (int64_t i = 0; i < cache.value_dim; ++i) {
      const int64_t strip = i / kKvStrip, entry = place_in_square(place, i % kKvStrip, kKvPositions);
      value[i] = scales[strip * kKvPositions] * values[strip * kKvStrip * kKvPositions + entry];
    }
  }
}

class AttentionCall {
 public:
  AttentionCall(const Cpu& cpu, const AttentionShape& shape, std::span<const AttentionSlice> slices, Mode mode,
                AttentionWork& work)
      : cpu_(cpu), shape_(shape), slices_(slices), layout_(head_layout(shape, mode.kv_bits())), work_(work) {
    work.blocks.clear();
    work.places.clear();
    for (int64_t row = 0; const AttentionSlice& slice : slices) {
      const int64_t end = slice.position + slice.length;
      slice.cache->prepare(slice.position, end, head_bytes(layout_) * shape.kv_heads);
      work.places.push_back({row, std::ssize(work.blocks)});
      for (int64_t b = 0; b < ceil_div(end, kKvPositions); ++b) work.blocks.push_back(slice.cache->block(b));
      row += slice.length;
    }
  }

  // A task has one head of one block, so no two write to the same cache line.
  void append(ConstRows k, ConstRows v) const {
    work_.appends.clear();
    for (int64_t index = 0; const AttentionSlice& slice : slices_) {
      for (int64_t first = 0, end = 0; first < slice.length; first = end) {
        end = std::min(slice.length, round_up(slice.position + first + 1, kKvPositions) - slice.position);
        work_.appends.push_back({index, first, end});
      }
      ++index;
    }
    const auto kernel = in_floats() ? cpu_.kernels.append_kv : cpu_.kernels.append_integer_kv;
    const int64_t parts = std::ssize(work_.appends);
    cpu_.pool.for_each_row(parts * shape_.kv_heads, 8 * k.rows / parts * layout_.head_dim, [&](int64_t task) {
      const AttentionWork::Append& part = work_.appends[task % parts];
      const int64_t head = task / parts, row = work_.places[part.slice].first_row;
      for (int64_t t = part.first; t < part.end; ++t) {
        kernel(head_of(part.slice, head), slices_[part.slice].position + t, k[row + t] + head * layout_.head_dim,
               v[row + t] + head * layout_.value_dim);
      }
    });
  }

  void attend(ConstRows q, Rows out) const {
    list_tasks(q.rows);
    const int64_t tasks = std::ssize(work_.tasks), parts = share_segments();
    const auto kernel = in_floats() ? cpu_.kernels.attend : cpu_.kernels.attend_integers;
    const auto with_partials = [&](const AttentionTask& task) {
      AttentionBlock block = block_of(task, q, out);
      if (parts > 1) block.partials = work_.partials.as<float>() + task.first_partial;
      return block;
    };
    cpu_.pool.parallel_for(tasks * parts, [&](int64_t index, int) {
      AttentionBlock block = with_partials(work_.tasks[index % tasks]);
      const int64_t count = block.end_segment, part = index / tasks;
      block.first_segment = ceil_div(count * part, parts);
      block.end_segment = ceil_div(count * (part + 1), parts);
      if (block.first_segment < block.end_segment) kernel(block);
    });
    if (parts == 1) return;
    cpu_.pool.for_each_row(tasks, work_.tasks.back().first_partial / tasks + 1,
                           [&](int64_t index) { cpu_.kernels.merge_segments(with_partials(work_.tasks[index])); });
  }

  void read(Rows keys, Rows values) const {
    const auto read_one = in_floats() ? read_kv<float> : layout_.bits == 8 ? read_kv<int8_t> : read_kv<int16_t>;
    for (int64_t index = 0, row = 0; index < std::ssize(slices_); ++index) {
      const AttentionSlice& slice = slices_[index];
      const int64_t first = shape_.first_visible(slice.position), count = slice.position + slice.length - first;
      cpu_.pool.for_each_row(count, 4 * keys.cols, [&](int64_t i) {
        for (int64_t head = 0; head < shape_.kv_heads; ++head) {
          read_one(head_of(index, head), first + i, keys[row + i] + head * layout_.head_dim,
                   values[row + i] + head * layout_.value_dim);
        }
      });
      row += count;
    }
  }

  void drop_behind_windows() const {
    for (const AttentionSlice& slice : slices_)
      slice.cache->drop_before(shape_.first_visible(slice.position + slice.length - slice.drafts));
  }

 private:
  bool in_floats() const { return layout_.bits == 32; }
  int64_t sharing() const { return shape_.heads / shape_.kv_heads; }

  KvHead head_of(int64_t slice, int64_t kv_head) const {
    KvHead head = layout_;
    head.blocks = work_.blocks.data() + work_.places[slice].first_block;
    head.offset = kv_head * head_bytes(layout_);
    return head;
  }

  // Whole blocks or segments behind the window are left out, which keeps each position in its vector lane.
  int64_t skipped_positions(int64_t position) const {
    const int64_t unit = in_floats() ? kKvPositions : kKvSegment;
    return shape_.first_visible(position) / unit * unit;
  }

  void list_tasks(int64_t rows) const {
    // Heads that share keys are kept together, to read them once, unless that would leave threads idle.
    const int64_t heads = ceil_div(sharing(), in_floats() ? ceil_div(cpu_.pool.width(), rows * shape_.kv_heads) : 1);
    const int64_t most = std::max<int64_t>(1, 48 / heads);
    work_.tasks.clear();
    for (int64_t index = 0; const AttentionSlice& slice : slices_) {
      for (int64_t head = 0, count = 0; head < shape_.heads; head += count) {
        count = std::min(heads, sharing() - head % sharing());
        // The latest positions take longest, so they start first.
        for (int64_t end = slice.length; end > 0; end -= most) {
          const int64_t first = std::max<int64_t>(0, end - most);
          const int64_t seen = slice.position + end - skipped_positions(slice.position + first);
          work_.tasks.push_back({index, first, end - first, head, count, ceil_div(seen, kKvSegment)});
        }
      }
      ++index;
    }
  }

  // Into how many parts each task's keys are cut, so that a few rows keep all threads busy.
  int64_t share_segments() const {
    constexpr int64_t kMostPartialFloats = 8 << 20;
    if (in_floats() || cpu_.pool.width() == 1) return 1;
    int64_t floats = 0, segments = 1;
    for (AttentionTask& task : work_.tasks) {
      task.first_partial = floats;
      floats += task.segments * task.positions * task.heads * (layout_.value_stride + kPartialTail);
      segments = std::max(segments, task.segments);
    }
    const int64_t parts = std::min(segments, ceil_div(4 * int64_t{cpu_.pool.width()}, std::ssize(work_.tasks)));
    if (parts == 1 || floats > kMostPartialFloats) return 1;
    work_.partials.reserve<float>(round_up(floats, 1 << 16));
    return parts;
  }

  AttentionBlock block_of(const AttentionTask& task, ConstRows q, Rows out) const {
    const int64_t row = work_.places[task.slice].first_row + task.first,
                  position = slices_[task.slice].position + task.first;
    const int64_t first = position - skipped_positions(position), padded = round_up(layout_.head_dim, kKvStrip);
    KvHead cache = head_of(task.slice, task.first_head / sharing());
    cache.blocks += (position - first) / kKvPositions;
    const int64_t score_stride =
        (in_floats() ? round_up(first + task.positions, kKvPositions) : padded) + 2 * kPartialTail;
    return {cache,
            q[row] + task.first_head * layout_.head_dim,
            out[row] + task.first_head * layout_.value_dim,
            q.stride,
            out.stride,
            first,
            task.positions,
            task.heads,
            shape_.window,
            shape_.scale,
            shape_.sinks.empty() ? nullptr : &shape_.sinks[task.first_head],
            score_stride,
            mixer_scratch(task.positions * task.heads * (score_stride + 2 * padded)),
            0,
            task.segments,
            nullptr,
            shape_.mask == nullptr ? nullptr : shape_.mask + row * shape_.mask_stride,
            shape_.mask_stride};
  }

  const Cpu& cpu_;
  const AttentionShape& shape_;
  std::span<const AttentionSlice> slices_;
  KvHead layout_;
  AttentionWork& work_;
};

}  // namespace

void cpu_attention(const Cpu& cpu, const AttentionShape& shape, std::span<const AttentionSlice> slices, ConstRows q,
                   ConstRows k, ConstRows v, Rows out, Mode mode) {
  if (q.rows == 0) return;
  thread_local AttentionWork work;
  const AttentionCall call(cpu, shape, slices, mode, work);
  call.append(k, v);
  call.attend(q, out);
  call.drop_behind_windows();
}

void cpu_extend_caches(const Cpu& cpu, const AttentionShape& shape, std::span<const AttentionSlice> slices, ConstRows k,
                       ConstRows v, Rows seen_keys, Rows seen_values, Mode mode) {
  AttentionWork work;
  const AttentionCall call(cpu, shape, slices, mode, work);
  call.append(k, v);
  call.read(seen_keys, seen_values);
  call.drop_behind_windows();
}

}  // namespace bitsmith
