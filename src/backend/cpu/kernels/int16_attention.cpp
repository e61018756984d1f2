// Attention over a cache of integers, for generation. Queries and softmax shares are rounded to 16 bits, at a length
// that keeps every sum within 32. A few rows at a time pass a segment, so their scores stay in the first cache.
#include "backend/cpu/kernels/pair_product.h"

namespace bitsmith::BITSMITH_ISA {

namespace {

// Loops over scores take two vectors at a time, so that no sum waits for the one before.
constexpr int64_t kStep = 2 * int64_t{kLanes};
constexpr float kLog2E = 1.44269504F, kRoundedLength = 32767, kMinusInfinity = -__builtin_inff();
static_assert(kKvStrip == kKvPositions && kKvSegment <= 16 * 16 && (16 * 32767.0 + kKvSegment) * kv_steps(16) < 0x1p31);

// 2^x for x ≤ 0, to a few parts in a million. From −127 down it is exactly 0.
BITSMITH_INLINE VecF power_of_two(VecF x) {
  constexpr float kRounder = 0x1.8p23F;
  const VecF bounded = max(splat(-127), x), whole = bounded + kRounder, rest = bounded - (whole - kRounder);
  VecF sum = fma(rest, splat(0.009582853F), splat(0.055906425F));
  sum = fma(fma(fma(sum, rest, splat(0.24024099F)), rest, splat(0.69312419F)), rest, splat(1));
  return (VecF)((VecU)sum + ((VecU)whole << 23));
}

// For rounding value(i), in the vectors from `first` to `end`.
template <class Value>
BITSMITH_INLINE float step_by_length(int64_t first, int64_t end, const Value& value) {
  VecF even{}, odd{};
  for (int64_t i = first; i < end; i += kStep) {
    even = fma(value(i), value(i), even);
    odd = fma(value(i + kLanes), value(i + kLanes), odd);
  }
  return __builtin_sqrtf(sum_lanes(even + odd) + 1e-36F) * (1 / kRoundedLength);
}

template <class Value>
BITSMITH_INLINE void round_to_steps(int64_t first, int64_t end, float step, int16_t* to, const Value& value) {
  const float inverse = 1 / step;
  for (int64_t i = first; i < end; i += kStep)
    store_as_shorts(to + i, round_to_int(value(i) * inverse), round_to_int(value(i + kLanes) * inverse));
}

// The rows' results so far, at the start of the block's scratch.
class RunningRows {
 public:
  explicit RunningRows(const AttentionBlock& block) : block_(block), width_(block.cache.value_stride) {
    for (int64_t r = 0; r < count(); ++r) {
      __builtin_memset(row(r), 0, sizeof(float) * width_);
      row(r)[width_] = block.sinks != nullptr ? kLog2E * block.sinks[r % block.heads] : kMinusInfinity;
      row(r)[width_ + 1] = block.sinks != nullptr ? 1 : 0;
    }
  }

  int64_t count() const { return block_.positions * block_.heads; }
  int64_t stride() const { return width_ + kPartialTail; }
  float* row(int64_t r) const { return block_.scratch + r * stride(); }

  void merge(int64_t r, const float* partial) const {
    if (partial[width_ + 1] == 0) return;
    float* sums = row(r);
    const float largest = partial[width_] > sums[width_] ? partial[width_] : sums[width_];
    const VecF old = power_of_two(splat(sums[width_] - largest)),
               added = power_of_two(splat(partial[width_] - largest));
    for (int64_t i = 0; i < width_; i += kLanes) store(sums + i, fma(load(partial + i), added, load(sums + i) * old));
    sums[width_] = largest;
    sums[width_ + 1] = sums[width_ + 1] * old[0] + partial[width_ + 1] * added[0];
  }

  void write_out() const {
    const int64_t dim = block_.cache.value_dim;
    for (int64_t r = 0; r < count(); ++r) {
      copy_scaled(row(r), 1 / row(r)[width_ + 1], dim,
                  block_.out + r / block_.heads * block_.out_stride + r % block_.heads * dim);
    }
  }

 private:
  const AttentionBlock& block_;
  int64_t width_;
};

template <class Entry>
class IntegerAttention {
 public:
  explicit IntegerAttention(const AttentionBlock& block)
      : block_(block),
        cache_(block.cache),
        key_strips_((cache_.head_dim + kKvStrip - 1) / kKvStrip),
        value_strips_(cache_.value_stride / kKvStrip),
        running_(block),
        own_partials_(running_.row(running_.count())),
        queries_(reinterpret_cast<int16_t*>(own_partials_ + running_.count() * running_.stride())),
        query_steps_(reinterpret_cast<float*>(queries_ + running_.count() * key_strips_ * kKvStrip)) {}

  void run() {
    round_queries();
    const int64_t rows = running_.count(), stride = running_.stride();
    for (int64_t segment = block_.first_segment; segment < block_.end_segment; ++segment) {
      for (int64_t row = 0, count = 0; row < rows; row += count) {
        count = next_tile(rows - row, kPairRows);
        float* partials =
            block_.partials != nullptr ? block_.partials + (segment * rows + row) * stride : own_partials_;
        attend_segment(segment * kKvSegment, row, count, partials);
        for (int64_t r = 0; r < count && block_.partials == nullptr; ++r)
          running_.merge(row + r, partials + r * stride);
      }
    }
    if (block_.partials == nullptr) running_.write_out();
  }

 private:
  // Positions, counted from the start of a segment and inside it.
  struct Span {
    int64_t first, end;
  };

  Span visible(int64_t row, int64_t start) const {
    const int64_t end = block_.first_position + row / block_.heads + 1 - start;
    return {block_.window > 0 && end > block_.window ? end - block_.window : 0, smaller(end, kKvSegment)};
  }

  const uint8_t* head(int64_t position) const { return cache_.blocks[position / kKvPositions] + cache_.offset; }
  const Entry* keys(int64_t position, int64_t strip) const {
    return reinterpret_cast<const Entry*>(head(position)) + strip * kSquare;
  }
  const Entry* values(int64_t position, int64_t strip) const {
    return reinterpret_cast<const Entry*>(head(position) + cache_.values_offset) + strip * kSquare;
  }
  const float* scales(int64_t position, int64_t strip) const {
    return reinterpret_cast<const float*>(head(position) + cache_.scales_offset) + strip * kKvPositions;
  }

  static void multiply(int64_t rows, const PairProduct<Entry>& product) {
    with_constant<kPairRows>(rows, [&](auto count) {
      product.upcoming[0] != nullptr ? multiply_pairs<count.value, true>(product)
                                     : multiply_pairs<count.value, false>(product);
    });
  }

  // A strip's square in each block of the segment that holds `position`, or in the last block that there is.
  // Only the first rows ask for memory; the others find it in the cache.
  template <class SquareOf>
  void aim_at_segment(PairProduct<Entry>& product, int64_t position, const SquareOf& square_of) const {
    const int64_t last = smaller(block_.first_position + block_.positions, block_.end_segment * kKvSegment) - 1;
    for (int64_t i = 0; i < kSegmentBlocks; ++i)
      product.upcoming[i] = square_of(smaller(position + i * kKvPositions, last));
  }

  void round_queries() {
    const int64_t dim = cache_.head_dim;
    for (int64_t r = 0; r < running_.count(); ++r) {
      const float* q = block_.q + r / block_.heads * block_.q_stride + r % block_.heads * dim;
      for (int64_t strip = 0, first = 0; strip < key_strips_; ++strip, first += kKvStrip) {
        const auto value = [&](int64_t i)
                               BITSMITH_INLINE_LAMBDA { return i < dim ? load_some(q + i, dim - i) : VecF{}; };
        const int64_t end = smaller(first + kKvStrip, dim);
        const float step = step_by_length(first, end, value);
        round_to_steps(first, end, step, queries_ + r * key_strips_ * kKvStrip, value);
        query_steps_[r * key_strips_ + strip] = step * block_.scale * kLog2E;
      }
    }
  }

  // A row meets only the vectors of positions that it sees, so its result does not depend on the rest of its tile.
  void attend_segment(int64_t start, int64_t row, int64_t rows, float* partials) {
    const Span tile{visible(row, start).first / kKvPositions * kKvPositions, visible(row + rows - 1, start).end};
    if (tile.first < tile.end) score(start, tile, row, rows);
    // Each step goes through all rows, since within a row it waits for a sum over the lanes.
    Span spans[kPairRows];
    const auto tail = [&](int64_t r) { return partials + r * running_.stride() + cache_.value_stride; };
    for (int64_t r = 0; r < rows; ++r) spans[r] = hide_unseen(r, visible(row + r, start));
    for (int64_t r = 0; r < rows && block_.mask != nullptr; ++r) {
      hide_masked(scores_[r], block_.mask + (row + r) / block_.heads * block_.mask_stride + start / 64, spans[r].first,
                  spans[r].end);
      if (largest_score(scores_[r], spans[r]) == kMinusInfinity) spans[r] = hide_unseen(r, {0, 0});
    }
    for (int64_t r = 0; r < rows; ++r) tail(r)[0] = largest_score(scores_[r], spans[r]);
    for (int64_t r = 0; r < rows; ++r) tail(r)[1] = exponentiate(scores_[r], spans[r], tail(r)[0]);
    for (int64_t strip = 0; strip < value_strips_ && tile.first < tile.end; ++strip) {
      weigh_values(start, tile, strip, spans, row, rows, partials);
    }
  }

  void score(int64_t start, Span tile, int64_t row, int64_t rows) {
    for (int64_t first = tile.first; first < tile.end; first += kKvPositions) {
      for (int64_t strip = 0; strip < key_strips_; ++strip) {
        const int64_t place = row * key_strips_ + strip;
        __builtin_prefetch(scales(start + first, strip));
        PairProduct<Entry> product{.a = queries_ + place * kKvStrip,
                                   .a_stride = key_strips_ * kKvStrip,
                                   .steps = query_steps_ + place,
                                   .steps_stride = key_strips_,
                                   .c = scores_[0] + first,
                                   .c_stride = kKvSegment,
                                   .depth = key_depth(cache_.head_dim, strip),
                                   .column_scales = scales(start + first, strip),
                                   .accumulate = strip > 0,
                                   .b = {keys(start + first, strip)}};
        // Each block of keys requests its quarter of the segment's values.
        const int64_t quarter = first / kKvPositions * (kSquare / kSegmentBlocks);
        if (row == 0)
          aim_at_segment(product, start + tile.first, [&](int64_t position) {
            return values(position, smaller(strip, value_strips_ - 1)) + quarter;
          });
        multiply(rows, product);
      }
    }
  }

  // Returns the whole vectors that hold what is seen.
  BITSMITH_INLINE Span hide_unseen(int64_t r, Span seen) {
    if (seen.first > 0 || seen.end < kKvSegment) __builtin_memset(shares_[r], 0, sizeof(shares_[r]));
    if (seen.first >= seen.end) return {0, 0};
    const Span span{seen.first / kStep * kStep, (seen.end + kStep - 1) / kStep * kStep};
    for (int64_t i = span.first; i < seen.first; ++i) scores_[r][i] = kMinusInfinity;
    for (int64_t i = seen.end; i < span.end; ++i) scores_[r][i] = kMinusInfinity;
    return span;
  }

  static BITSMITH_INLINE float largest_score(const float* scores, Span span) {
    VecF largest = splat(kMinusInfinity);
    for (int64_t i = span.first; i < span.end; i += kStep)
      largest = max(largest, max(load(scores + i), load(scores + i + kLanes)));
    return max_lane(largest);
  }

  // Turns scores into shares, and returns their sum.
  static BITSMITH_INLINE float exponentiate(float* scores, Span span, float largest) {
    VecF sum{};
    for (int64_t i = span.first; i < span.end; i += kStep) {
      const VecF even = power_of_two(load(scores + i) - largest),
                 odd = power_of_two(load(scores + i + kLanes) - largest);
      store(scores + i, even);
      store(scores + i + kLanes, odd);
      sum += even + odd;
    }
    return sum_lanes(sum);
  }

  void weigh_values(int64_t start, Span tile, int64_t strip, const Span* spans, int64_t row, int64_t rows,
                    float* partials) {
    alignas(64) float value_scales[kKvSegment];
    float steps[kPairRows];
    PairProduct<Entry> product{shares_[0] + tile.first,     kKvSegment,       steps, 1,
                               partials + strip * kKvStrip, running_.stride()};
    product.squares = 0;
    for (int64_t first = tile.first; first < tile.end; first += kKvPositions, ++product.squares) {
      __builtin_memcpy(value_scales + first, scales(start + first, key_strips_ + strip), sizeof(float) * kKvPositions);
      product.b[product.squares] = values(start + first, strip);
    }
    if (row == 0) {
      aim_at_segment(product, start + kKvSegment, [&](int64_t position) {
        for (int64_t i = 0; i < kKvPositions; i += 16) {
          __builtin_prefetch(scales(position, strip) + i, 0, 2);
          __builtin_prefetch(scales(position, key_strips_ + strip) + i, 0, 2);
        }
        return keys(position, strip);
      });
    }
    const auto shares_of = [&](int64_t r) BITSMITH_INLINE_LAMBDA {
      return [&, shares = scores_[r]](int64_t i)
                 BITSMITH_INLINE_LAMBDA { return load(shares + i) * load(value_scales + i); };
    };
    for (int64_t r = 0; r < rows; ++r) steps[r] = step_by_length(spans[r].first, spans[r].end, shares_of(r));
    for (int64_t r = 0; r < rows; ++r) round_to_steps(spans[r].first, spans[r].end, steps[r], shares_[r], shares_of(r));
    multiply(rows, product);
  }

  const AttentionBlock& block_;
  const KvHead& cache_;
  int64_t key_strips_, value_strips_;
  RunningRows running_;
  float* own_partials_;
  int16_t* queries_;
  float* query_steps_;
  alignas(64) float scores_[kPairRows][kKvSegment];
  alignas(64) int16_t shares_[kPairRows][kKvSegment];
};

}  // namespace

void attend_integers(const AttentionBlock& block) {
  [[maybe_unused]] const FlushSubnormals flush;
  if (block.cache.bits == 8) return IntegerAttention<int8_t>(block).run();
  IntegerAttention<int16_t>(block).run();
}

void merge_segments(const AttentionBlock& block) {
  [[maybe_unused]] const FlushSubnormals flush;
  const RunningRows running(block);
  for (int64_t segment = block.first_segment; segment < block.end_segment; ++segment) {
    for (int64_t r = 0; r < running.count(); ++r)
      running.merge(r, block.partials + (segment * running.count() + r) * running.stride());
  }
  running.write_out();
}

}  // namespace bitsmith::BITSMITH_ISA
