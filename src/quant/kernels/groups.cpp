#include "base/simd.h"
#include "quant/group_kernels.h"

namespace bitsmith::BITSMITH_ISA {
namespace {

constexpr int kClipSteps = 16;
constexpr float kClipStep = 0.0125F;

// The search moves each end of a group's range inward by these fractions of a code step. Feedback makes near grids
// give unrelated codes, so there more of them pay.
constexpr float kPlainInsets[] = {-0.1F, 0.13F, 0.35F, 0.58F, 0.85F};
constexpr float kCoupledInsets[] = {-0.15F, 0.05F, 0.25F, 0.45F, 0.65F, 0.9F};
constexpr int kRefits = 2;

struct Grid {
  VecF scale, bias;
};

struct Range {
  VecF low, high;
};

BITSMITH_INLINE Grid pick(VecI first, Grid a, Grid b) { return {first ? a.scale : b.scale, first ? a.bias : b.bias}; }

template <int kDropped>
BITSMITH_INLINE VecF round_mantissa(VecF value) {
  const auto bits = (VecU)value;
  return (VecF)((bits + ((1U << (kDropped - 1)) - 1) + ((bits >> kDropped) & 1)) >> kDropped << kDropped);
}

// The nearest value that `type` holds.
BITSMITH_INLINE VecF stored(VecF value, DType type) {
  if (type == DType::kBf16) return round_mantissa<16>(value);
  if (type != DType::kF16) return value;
  const VecF size = abs(value);
  VecF rounded = size < 0x1p-14F ? (size + 0.5F) - 0.5F : round_mantissa<13>(size);
  rounded = rounded > 65504.0F ? splat(__builtin_inff()) : rounded;
  return (VecF)((VecU)rounded | ((VecU)value & 0x80000000U));
}

// kLanes rows of a tile.
struct Lanes {
  const GroupProblem& problem;
  GroupTile& tile;
  int first;

  BITSMITH_INLINE VecF weight(int j) const { return load(&tile.weights[j][first]); }
  BITSMITH_INLINE VecF top_code() const { return splat(static_cast<float>((1 << problem.bits) - 1)); }
  BITSMITH_INLINE Grid as_stored(Grid grid) const {
    return {stored(grid.scale, problem.scale_type), stored(grid.bias, problem.scale_type)};
  }

  Range range() const {
    Range range{weight(0), weight(0)};
    for (int j = 1; j < problem.size; ++j) range = {min(range.low, weight(j)), max(range.high, weight(j))};
    return range;
  }

  template <class CodeOf>
  BITSMITH_INLINE void finish(Grid grid, const CodeOf& code_of) const {
    VecF error{}, energy{};
    for (int j = 0; j < problem.size; ++j) {
      const VecF code = code_of(j);
      const VecF miss = weight(j) - (grid.scale * code + grid.bias);
      error = fma(miss, miss, error);
      energy = fma(weight(j), weight(j), energy);
      store(&tile.codes[j][first], code);
    }
    store(tile.scales + first, grid.scale);
    store(tile.biases + first, grid.bias);
    store(tile.error + first, error);
    store(tile.energy + first, energy);
  }
};

BITSMITH_INLINE VecF nearest_code(VecF position, VecF top_code) { return round(min(max(position, VecF{}), top_code)); }

// MLX's grid, before it is stored: zero and the end of larger magnitude both lie on it.
BITSMITH_INLINE Grid stock_grid(Range range, VecF top_code) {
  const VecI low_is_edge = abs(range.low) > abs(range.high);
  const VecF step = max((range.high - range.low) / top_code, splat(1e-7F));
  const VecF scale = low_is_edge ? step : -step;
  const VecF edge = low_is_edge ? range.low : range.high;
  const VecF zero_code = round(edge / scale);
  return pick(zero_code != 0, {edge / zero_code, edge}, {scale, VecF{}});
}

BITSMITH_INLINE VecF stock_code(VecF weight, Range range, Grid grid, VecF top_code) {
  return nearest_code((min(max(weight, range.low), range.high) - grid.bias) / grid.scale, top_code);
}

void finish_stock(const Lanes& lanes, Range range) {
  const VecF top_code = lanes.top_code();
  const Grid grid = stock_grid(range, top_code);
  lanes.finish(lanes.as_stored(grid), [&](int j) { return stock_code(lanes.weight(j), range, grid, top_code); });
}

void round_lanes(const Lanes& lanes) { finish_stock(lanes, lanes.range()); }

void clip_lanes(const Lanes& lanes) {
  const VecF top_code = lanes.top_code();
  const Range full = lanes.range();
  Range best = full;
  VecF best_error = splat(__builtin_inff());
  for (int step = 0; step < kClipSteps; ++step) {
    const float factor = 1 - kClipStep * static_cast<float>(step);
    const DType type = step == 0 ? DType::kF32 : lanes.problem.scale_type;
    const Range range{stored(full.low * factor, type), stored(full.high * factor, type)};
    const Grid grid = stock_grid(range, top_code);
    const Grid kept = lanes.as_stored(grid);
    VecF error{};
    for (int j = 0; j < lanes.problem.size; ++j) {
      const VecF miss = lanes.weight(j) - (kept.scale * stock_code(lanes.weight(j), range, grid, top_code) + kept.bias);
      error = fma(miss, miss, error);
    }
    const VecI better = error < best_error;
    best = {better ? range.low : best.low, better ? range.high : best.high};
    best_error = better ? error : best_error;
  }
  finish_stock(lanes, best);
}

// For each of kCount tries, Σₖ coupling[j][k] · code[k] over the codes chosen so far, which are those after j.
#if defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)
template <int kCount>
class CoupledCodes {
 public:
  explicit CoupledCodes(const GroupProblem& problem) : problem_(problem) {}

  // `ones` is 1 + Σₖ coupling[j][k].
  BITSMITH_INLINE void carry_to(int j, float ones, VecF (&carried)[kCount]) const {
    const int8_t* row = problem_.coupling_bytes + j * problem_.size;
    VecI sums[kCount] = {};
    for (int pack = problem_.size / kPacked - 1; pack > j / kPacked; --pack)
      add_products(packs_[pack], row + kPacked * pack, sums);
    // The latest codes come last, since the next ones wait for them.
    add_products(open_, row + j / kPacked * kPacked, sums);
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) {
      carried[i] = to_float(sums[i]) * problem_.coupling_steps[j];
      if constexpr (kCentre != 0) carried[i] += kCentre * (ones - 1);
    }
  }

  BITSMITH_INLINE void set(int j, int i, VecF code) {
    const VecU whole = (VecU)round_to_int(code) ^ kCentre;
    open_[i] = (j % kPacked == kPacked - 1 ? VecU{} : open_[i]) | whole << (j % kPacked * (32 / kPacked));
    packs_[j / kPacked][i] = open_[i];
  }

 private:
#if defined(__AVX2__)
  static constexpr unsigned kCentre = 0;
#else
  static constexpr unsigned kCentre = 128;  // Arm's bytes are signed
#endif

  // A lane holds kPacked codes. Without VNNI, x86's byte products would saturate on codes of 8 bits.
#if defined(__AVX512VNNI__) || defined(__ARM_FEATURE_DOTPROD)
  static constexpr int kPacked = 4;

  static BITSMITH_INLINE void add_products(const VecU (&codes)[kCount], const int8_t* four, VecI (&sums)[kCount]) {
    const VecI couplings = VecI{} + load<int32_t>(four);
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) sums[i] = dot_bytes(sums[i], (VecI)codes[i], couplings);
  }
#else
  static constexpr int kPacked = 2;

  static BITSMITH_INLINE void add_products(const VecU (&codes)[kCount], const int8_t* two, VecI (&sums)[kCount]) {
    const VecI couplings = widen_pair(two);
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) sums[i] += dot_halves((VecI)codes[i], couplings);
  }
#endif

  const GroupProblem& problem_;
  VecU open_[kCount] = {};
  VecU packs_[kMaxGroup / kPacked][kCount];
};
#else
template <int kCount>
class CoupledCodes {
 public:
  explicit CoupledCodes(const GroupProblem& problem) : problem_(problem) {}

  BITSMITH_INLINE void carry_to(int j, float /*ones*/, VecF (&carried)[kCount]) const {
    for (int k = problem_.size - 1; k > j; --k) {
      const VecF coupling = splat(problem_.coupling[j * problem_.size + k]);
#pragma GCC unroll 8
      for (int i = 0; i < kCount; ++i) carried[i] = fma(coupling, codes_[k][i], carried[i]);
    }
  }

  BITSMITH_INLINE void set(int j, int i, VecF code) { codes_[j][i] = code; }

 private:
  const GroupProblem& problem_;
  VecF codes_[kMaxGroup][kCount];
};
#endif

enum class Metric { kPlain, kWeighted, kCoupled };

// Tries many grids. Each try chooses codes, then moves the grid to the least-squares line through them.
// With coupling, the codes are chosen last to first, each making up for the errors of those before it,
// and weights, codes and the constant 1 all enter the line fit as v[j] + Σₖ coupling[j][k] · v[k].
template <Metric kMetric>
class Search {
 public:
  explicit Search(const Lanes& lanes) : lanes_(lanes), problem_(lanes.problem), top_code_(lanes.top_code()) {
    for (int j = 0; j < problem_.size; ++j) {
      targets_[j] = lanes.weight(j);
      ones_[j] = 1;
    }
    if constexpr (kCoupled) couple_targets();
    for (int j = 0; j < problem_.size; ++j) {
      one_one_ += (kMetric == Metric::kPlain ? 1 : problem_.importance[j]) * ones_[j] * ones_[j];
    }
  }

  void run() {
    const Range range = lanes_.range();
    coded_on_ = best_ = lanes_.as_stored(stock_grid(range, top_code_));
    try_grid(best_);
    const VecF step = (range.high - range.low) / top_code_;
    for (int start = 0; start < kStarts; ++start) {
      const VecF low = range.low + step * kInsets[start];
      Grid grids[kStarts];
      for (int i = 0; i < kStarts; ++i) {
        grids[i] = lanes_.as_stored({(range.high - step * kInsets[i] - low) / top_code_, low});
      }
      try_grids<kStarts>(grids);
    }
    for (int refit = 0; refit < kRefits; ++refit) try_grid(best_);

    VecF codes[kMaxGroup];
    Sums unused[1];
    choose_codes<1>(kCoupled ? &coded_on_ : &best_, unused, [&](int j, VecF code) { codes[j] = code; });
    lanes_.finish(best_, [&](int j) { return codes[j]; });
  }

 private:
  static constexpr bool kCoupled = kMetric == Metric::kCoupled;
  static constexpr const float* kInsets = kCoupled ? kCoupledInsets : kPlainInsets;
  static constexpr int kStarts = (kCoupled ? sizeof(kCoupledInsets) : sizeof(kPlainInsets)) / sizeof(float);

  // Weighted products of the miss, the code and the constant 1.
  struct Sums {
    VecF miss_miss{}, miss_code{}, miss_one{}, code_code{}, code_one{};
  };

  // Several at a time, since each sum waits on itself.
  void couple_targets() {
    constexpr int kTogether = 8;
    for (int first = 0; first < problem_.size; first += kTogether) {
      VecF sums[kTogether] = {};
      float ones[kTogether] = {};
      for (int k = first + 1; k < problem_.size; ++k) {
#pragma GCC unroll 8
        for (int j = 0; j < kTogether; ++j) {
          const float coupling = problem_.coupling[(first + j) * problem_.size + k];
          sums[j] = fma(splat(coupling), lanes_.weight(k), sums[j]);
          ones[j] += coupling;
        }
      }
#pragma GCC unroll 8
      for (int j = 0; j < kTogether; ++j) {
        targets_[first + j] += sums[j];
        ones_[first + j] += ones[j];
      }
    }
  }

  BITSMITH_INLINE void add(Sums& sums, int j, VecF miss, VecF code) const {
    const VecF weighted_miss = kMetric == Metric::kPlain ? miss : miss * problem_.importance[j];
    const VecF weighted_code = kMetric == Metric::kPlain ? code : code * problem_.importance[j];
    sums.miss_miss = fma(weighted_miss, miss, sums.miss_miss);
    sums.miss_code = fma(weighted_miss, code, sums.miss_code);
    sums.code_code = fma(weighted_code, code, sums.code_code);
    sums.miss_one = kCoupled ? fma(weighted_miss, splat(ones_[j]), sums.miss_one) : sums.miss_one + weighted_miss;
    sums.code_one = kCoupled ? fma(weighted_code, splat(ones_[j]), sums.code_one) : sums.code_one + weighted_code;
  }

  template <int kCount, class KeepCode>
  BITSMITH_INLINE void choose_codes(const Grid* grids, Sums* totals, const KeepCode& keep_code) const {
    Sums sums[kCount];
    VecF inverse[kCount];
    for (int i = 0; i < kCount; ++i) inverse[i] = grids[i].scale != 0 ? 1 / grids[i].scale : VecF{};
    CoupledCodes<kCount> chosen(problem_);
    for (int j = problem_.size - 1; j >= 0; --j) {
      VecF carried[kCount] = {};
      if constexpr (kCoupled) chosen.carry_to(j, ones_[j], carried);
#pragma GCC unroll 8
      for (int i = 0; i < kCount; ++i) {
        const VecF target = kCoupled ? fma(grids[i].bias, splat(-ones_[j]), targets_[j]) : targets_[j] - grids[i].bias;
        VecF code = nearest_code(kCoupled ? fma(target, inverse[i], -carried[i]) : target * inverse[i], top_code_);
        keep_code(j, code);
        if constexpr (kCoupled) {
          chosen.set(j, i, code);
          code += carried[i];
        }
        add(sums[i], j, fma(-grids[i].scale, code, target), code);
      }
    }
    for (int i = 0; i < kCount; ++i) totals[i] = sums[i];
  }

  BITSMITH_INLINE void keep_if_better(Grid coded_on, Grid grid, VecF loss) {
    const VecI better = loss < best_loss_;
    coded_on_ = pick(better, coded_on, coded_on_);
    best_ = pick(better, grid, best_);
    best_loss_ = better ? loss : best_loss_;
  }

  BITSMITH_INLINE void refit(Grid grid, const Sums& sums) {
    keep_if_better(grid, grid, sums.miss_miss);
    const VecF mean_code = sums.code_one / one_one_;
    const VecF spread = sums.code_code - mean_code * sums.code_one;
    const VecF slope = spread > sums.code_code * 1e-5F ? (sums.miss_code - mean_code * sums.miss_one) / spread : VecF{};
    // The bias is fitted to the scale as stored, and the loss is that of both as stored.
    const VecF scale = stored(grid.scale + slope, problem_.scale_type);
    const VecF scale_change = scale - grid.scale;
    const VecF bias = stored(grid.bias + (sums.miss_one / one_one_ - scale_change * mean_code), problem_.scale_type);
    const VecF bias_change = bias - grid.bias;
    const VecF loss =
        sums.miss_miss + bias_change * (bias_change * one_one_ - 2 * sums.miss_one) +
        scale_change * (scale_change * sums.code_code + 2 * (bias_change * sums.code_one - sums.miss_code));
    keep_if_better(grid, {scale, bias}, loss);
  }

  template <int kCount>
  void try_grids(const Grid* grids) {
    // Coupled tries wait on each code in turn, so they run side by side. Plain ones would only run out of registers.
    constexpr int kTogether = kCoupled ? kCount : 1;
    Sums sums[kCount];
    for (int i = 0; i < kCount; i += kTogether) choose_codes<kTogether>(grids + i, sums + i, [](int, VecF) {});
    for (int i = 0; i < kCount; ++i) refit(grids[i], sums[i]);
  }
  void try_grid(Grid grid) { try_grids<1>(&grid); }

  const Lanes& lanes_;
  const GroupProblem& problem_;
  VecF top_code_;
  VecF targets_[kMaxGroup];
  Grid coded_on_{}, best_{};  // the best codes were chosen on the first, and fit the second best
  VecF best_loss_ = splat(__builtin_inff());
  float ones_[kMaxGroup];
  float one_one_ = 0;
};

void search_lanes(const Lanes& lanes) {
  if (lanes.problem.coupling != nullptr) {
    Search<Metric::kCoupled>(lanes).run();
  } else if (lanes.problem.importance != nullptr) {
    Search<Metric::kWeighted>(lanes).run();
  } else {
    Search<Metric::kPlain>(lanes).run();
  }
}

template <void (*kKernel)(const Lanes&)>
void over_tile(const GroupProblem& problem, GroupTile& tile) {
  for (int first = 0; first < kTileRows; first += kLanes) kKernel({problem, tile, first});
}

}  // namespace

const GroupKernels& group_kernels() {
  static constexpr GroupKernels kKernels{over_tile<round_lanes>, over_tile<clip_lanes>, over_tile<search_lanes>};
  return kKernels;
}

}  // namespace bitsmith::BITSMITH_ISA
