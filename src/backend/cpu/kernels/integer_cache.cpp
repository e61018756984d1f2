// Rounds keys and values into a cache of integers.
#include "backend/cpu/kernels/pairs.h"

namespace bitsmith::BITSMITH_ISA {

namespace {

// Up to a strip of a key or a value. Returns its scale.
float round_strip(const float* from, int64_t count, int bits, int16_t (&to)[kKvStrip]) {
  VecF parts[kKvStrip / kLanes], magnitudes = splat(kSmallestInt8Range);
  for (int64_t v = 0; v < kKvStrip / kLanes; ++v) {
    parts[v] = v * kLanes < count ? load_some(from + v * kLanes, count - v * kLanes) : VecF{};
    magnitudes = max(magnitudes, abs(parts[v]));
  }
  const float largest = max_lane(magnitudes), steps = bits == 8 ? kv_steps(8) : kv_steps(16), inverse = steps / largest;
  for (int64_t v = 0; v < kKvStrip / kLanes; v += 2)
    store_as_shorts(to + v * kLanes, round_to_int(parts[v] * inverse), round_to_int(parts[v + 1] * inverse));
  return largest / steps;
}

template <class Entry>
void append_integers(const KvHead& cache, int64_t position, const float* key, const float* value) {
  uint8_t* head = cache.blocks[position / kKvPositions] + cache.offset;
  const int64_t place = position % kKvPositions;
  float* scale = reinterpret_cast<float*>(head + cache.scales_offset) + place;
  int16_t rounded[kKvStrip];
  for (int64_t first = 0; first < cache.head_dim; first += kKvStrip, scale += kKvPositions) {
    const int64_t count = smaller(kKvStrip, cache.head_dim - first);
    *scale = round_strip(key + first, count, cache.bits, rounded);
    Entry* to = reinterpret_cast<Entry*>(head) + first * kKvPositions +
                place_in_square(0, place, key_depth(cache.head_dim, first / kKvStrip));
    for (int64_t i = 0; i < count; i += 2, to += 2 * kKvPanel) {
      to[0] = static_cast<Entry>(rounded[i]);
      to[1] = static_cast<Entry>(rounded[i + 1]);
    }
  }
  for (int64_t first = 0; first < cache.value_dim; first += kKvStrip, scale += kKvPositions) {
    *scale = round_strip(value + first, cache.value_dim - first, cache.bits, rounded);
    Entry* to = reinterpret_cast<Entry*>(head + cache.values_offset) + first * kKvPositions +
                place_in_square(place, 0, kKvPositions);
    for (int64_t panel = 0; panel < kKvStrip; panel += kKvPanel, to += kKvPanel * kKvPositions) {
      for (int64_t i = 0; i < kKvPanel; ++i) to[2 * i] = static_cast<Entry>(rounded[panel + i]);
    }
  }
}

}  // namespace

void append_integer_kv(const KvHead& cache, int64_t position, const float* key, const float* value) {
  (cache.bits == 8 ? append_integers<int8_t> : append_integers<int16_t>)(cache, position, key, value);
}

}  // namespace bitsmith::BITSMITH_ISA
