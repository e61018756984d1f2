#include "quant/exact_grid.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "base/scalar.h"
#include "quant/group_kernels.h"

namespace bitsmith {

namespace {

// Four lanes need no more than the baseline of x86-64 or Arm. Every group size is a multiple.
using Four = float __attribute__((vector_size(16)));
using FourInts = int32_t __attribute__((vector_size(16)));
using Places = std::array<Four, kMaxGroup / 4>;

constexpr int kMaxStepParts = 7;

Four four_at(std::span<const float> group, size_t index) { return load_unaligned<Four>(&group[4 * index]); }
Four sizes_of(Four values) { return std::bit_cast<Four>(std::bit_cast<FourInts>(values) & INT32_MAX); }
float total_of(Four values) { return values[0] + values[1] + values[2] + values[3]; }
bool all_set(FourInts mask) { return (mask[0] & mask[1] & mask[2] & mask[3]) != 0; }

float stored_as(DType type, float value) {
  if (type == DType::kBf16) return bf16_to_float(float_to_bf16(value));
  return type == DType::kF16 ? f16_to_float(float_to_f16(value)) : value;
}

// How far, for its size, a value may have been moved by the narrowest format that holds the whole group.
float rounding_of(std::span<const float> group) {
  uint32_t bits = 0;
  for (const float weight : group) bits |= std::bit_cast<uint32_t>(weight);
  return (bits & 0xFFFF) == 0 ? 0x1p-8F : (bits & 0x1FFF) == 0 ? 0x1p-11F : 0x1p-21F;
}

// The fewest equal steps from the lowest weight to the highest that meet all others, and each weight's place among
// them.
std::optional<int> find_steps(std::span<const float> group, int most, Places& places) {
  const size_t fours = group.size() / 4;
  Four lows = four_at(group, 0), highs = lows;
  FourInts finite = ~FourInts{};
  for (size_t j = 0; j < fours; ++j) {
    const Four weights = four_at(group, j);
    lows = weights < lows ? weights : lows;
    highs = weights > highs ? weights : highs;
    finite &= sizes_of(weights) < 1e30F;
    places[j] = Four{};
  }
  const float low = std::min({lows[0], lows[1], lows[2], lows[3]});
  const float high = std::max({highs[0], highs[1], highs[2], highs[3]});
  if (!all_set(finite)) return {};
  if (low == high) return 0;
  // Past a sixth of a step, chance would pass for a grid.
  constexpr float kLoosest = 1.F / 6;
  const float rounding = rounding_of(group), inverse = 1 / (high - low);
  if (!std::isfinite(inverse)) return {};
  Places shares, slacks;
  for (size_t j = 0; j < fours; ++j) {
    const Four weights = four_at(group, j), share = shares[j] = (weights - low) * inverse;
    // The weight and both ends were rounded, and so was the share.
    slacks[j] =
        0x1p-22F + (sizes_of(weights) + (1 - share) * std::abs(low) + share * std::abs(high)) * (rounding * inverse);
  }
  for (int steps = 1; steps <= most; ++steps) {
    // Steps finer than the source's rounding can be told only from weights that were not rounded at all.
    const float loosest = rounding * static_cast<float>(steps) < 2 * kLoosest ? kLoosest : 1e-3F;
    size_t j = 0;
    for (const auto count = static_cast<float>(steps); j < fours; ++j) {
      places[j] = __builtin_convertvector(__builtin_convertvector(shares[j] * count + 0.5F, FourInts), Four);
      const Four miss = sizes_of(shares[j] * count - places[j]);
      if (!all_set((miss <= slacks[j] * count) & (miss <= loosest))) break;
    }
    if (j == fours) return steps;
  }
  return {};
}

struct StoredGrid {
  float scale = 0, bias = 0;
  int first_code = 0;  // of the lowest weight; a negative scale counts down from it
};

// Scale and bias are rounded to `type`. Moving the codes by whole steps, or turning them round, changes only the
// bias, so the choice falls on the one that is rounded least. Each of the `steps` is cut into `parts`.
StoredGrid fit_grid(std::span<const float> group, const Places& places, int steps, int parts, int top, DType type) {
  if (steps == 0) {
    const float bias = stored_as(type, group[0]), rest = stored_as(type, group[0] - bias);
    return {rest, bias, rest == 0 ? 0 : 1};
  }
  Four p{}, w{}, pp{}, pw{};
  for (size_t j = 0; j < group.size() / 4; ++j) {
    const Four above_first = four_at(group, j) - group[0];
    p += places[j];
    pp += places[j] * places[j];
    w += above_first;
    pw += places[j] * above_first;
  }
  const auto count = static_cast<double>(group.size());
  const double sum_p = total_of(p), sum_w = total_of(w);
  const double slope = (count * total_of(pw) - sum_p * sum_w) / (count * total_of(pp) - sum_p * sum_p);
  const float step = stored_as(type, static_cast<float>(slope / parts));
  steps *= parts;
  double lowest = group[0] + (sum_w - sum_p * parts * step) / count;
  // Nearly all such grids pass through zero, which the mean of rounded weights misses by a little.
  if (const double whole = std::round(lowest / step); std::abs(lowest / step - whole) < 0.01) lowest = whole * step;
  StoredGrid best{0, std::numeric_limits<float>::infinity()};  // if the type is too narrow
  double least = std::numeric_limits<double>::infinity();
  for (int shift = 0; shift <= top - steps && least > 0; ++shift) {
    for (const int first_code : {shift, -(steps + shift)}) {
      const double exact = lowest - static_cast<double>(step) * first_code;
      const float bias = stored_as(type, static_cast<float>(exact));
      if (!(std::abs(bias - exact) < least)) continue;
      least = std::abs(bias - exact);
      best = {first_code < 0 ? -step : step, bias, std::abs(first_code)};
    }
  }
  return best;
}

struct GroupOnGrid {
  StoredGrid grid;
  std::array<uint8_t, kMaxGroup> codes{};
  float error = 0, energy = 0;
};

GroupOnGrid place_on_grid(std::span<const float> group, const Places& places, int steps, int parts, int top,
                          DType type) {
  GroupOnGrid result{fit_grid(group, places, steps, parts, top, type)};
  const auto [scale, bias, first_code] = result.grid;
  Four errors{}, energies{};
  std::array<FourInts, kMaxGroup / 4> codes;
  for (size_t j = 0; j < group.size() / 4; ++j) {
    const Four code = static_cast<float>(first_code) + places[j] * static_cast<float>(scale < 0 ? -parts : parts);
    const Four weights = four_at(group, j), miss = weights - (scale * code + bias);
    errors += miss * miss;
    energies += weights * weights;
    codes[j] = __builtin_convertvector(code, FourInts);
  }
  const auto* bytes = reinterpret_cast<const uint8_t*>(codes.data());
  for (size_t j = 0; j < group.size(); ++j)
    result.codes[j] = static_cast<uint8_t>(load_unaligned<int32_t>(bytes + 4 * j));
  result.error = total_of(errors);
  result.energy = total_of(energies);
  return result;
}

}  // namespace

std::optional<ErrorSums> store_on_own_grid(std::span<const float> weights, int64_t row, AffineMatrix& out) {
  const auto [bits, size] = out.spec;
  const int top = (1 << bits) - 1;
  const int64_t groups = out.cols / size, scale_bytes = dtype_bytes(out.scale_type);
  ErrorSums sums;
  Places places;
  for (int64_t g = 0; g < groups; ++g) {
    const std::span<const float> group = weights.subspan(g * size, size);
    const std::optional<int> steps = find_steps(group, top, places);
    if (!steps) return {};
    GroupOnGrid best = place_on_grid(group, places, *steps, 1, top, out.scale_type);
    // A group that skips codes shows only a multiple of its scale, which the scale's type may not hold.
    const int most_parts = *steps > 0 ? std::min(top / *steps, kMaxStepParts) : 1;
    for (int parts = 2; parts <= most_parts && best.error > 0; ++parts) {
      const GroupOnGrid finer = place_on_grid(group, places, *steps, parts, top, out.scale_type);
      if (finer.error < best.error) best = finer;
    }
    const auto& [grid, codes, error, energy] = best;
    sums += {error, energy};
    const int64_t index = row * groups + g;
    pack_codes(std::span(codes).first(size), bits, &out.codes[index * size * bits / 8]);
    encode_floats(out.scale_type, {&grid.scale, 1}, &out.scales[index * scale_bytes]);
    encode_floats(out.scale_type, {&grid.bias, 1}, &out.biases[index * scale_bytes]);
  }
  return sums;
}

bool lies_on_grid(ConstRows weights, AffineSpec spec) {
  Places places;
  for (int64_t row = 0; row < weights.rows; ++row) {
    for (int64_t first = 0; first < weights.cols; first += spec.group) {
      if (!find_steps(weights.row(row).subspan(first, spec.group), (1 << spec.bits) - 1, places)) return false;
    }
  }
  return true;
}

}  // namespace bitsmith
