// Products on Intel's matrix unit or AMD's vector one: both operands are rounded to bf16 and packed into tiles, and
// sums are float.
#include <immintrin.h>

#include "backend/cpu/kernels/floats.h"
#include "backend/cpu/kernels/quads.h"

namespace bitsmith::BITSMITH_ISA {

namespace {

constexpr int64_t kSide = 16, kTileDepth = 32, kSteps = 16, kDepth = kSteps * kTileDepth, kStripPanels = 4;

// Each lane holds two neighbours along the depth. A left tile has a vector for each row of the product, and a right
// tile a lane for each column, so either is the other's transpose.
using Tile = VecF[kSide];
// 16 rows or columns of the product, over kDepth.
using Panel = Tile[kSteps];

struct Bf16Panels {
  Panel left[kMaxBlockRows / kSide], right[kStripPanels];
  float decoded[kSide][kDepth + kLanes];
  VecF sums[2 * kSide][2];
};
static_assert(sizeof(Bf16Panels) <= kProductScratchBytes && kMaxBlockRows % (2 * kSide) == 0);

BITSMITH_INLINE VecF load_or_zero(const float* from, int64_t left) { return left > 0 ? load_some(from, left) : VecF{}; }

BITSMITH_INLINE VecF pairs_along(const float* from, int64_t left) {
  return (VecF)_mm512_cvtne2ps_pbh(load_or_zero(from + kLanes, left - kLanes), load_some(from, left));
}

BITSMITH_INLINE VecF pairs_along(const uint8_t* from, int64_t left) {
  return (VecF)_mm512_maskz_loadu_epi16(left >= kTileDepth ? ~0U : (1U << left) - 1, from);
}

BITSMITH_INLINE VecF pairs_across(VecF even, VecF odd) {
  const VecU lanes = (VecU)lane_numbers();
  return (VecF)_mm512_permutexvar_epi16((__m512i)(lanes | (lanes + kLanes) << 16),
                                        (__m512i)_mm512_cvtne2ps_pbh(odd, even));
}

// vector_of(step, i) gives vector i of a tile.
template <bool kTranspose, class VectorOf>
BITSMITH_INLINE void pack(int64_t depth, Panel& panel, const VectorOf& vector_of) {
  for (int64_t step = 0; step * kTileDepth < depth; ++step) {
    Tile tile;
    BITSMITH_UNROLL
    for (int i = 0; i < kSide; ++i) tile[i] = vector_of(step * kTileDepth, i);
    if constexpr (kTranspose) transpose(tile);
    BITSMITH_UNROLL
    for (int i = 0; i < kSide; ++i) panel[step][i] = tile[i];
  }
}

// Packs up to 16 rows that run along the depth: floats, or bf16 as bytes.
template <bool kRight, class RowOf>
void pack_rows(int64_t rows, int64_t depth, Panel& panel, const RowOf& row_of) {
  constexpr int64_t kElements = sizeof(*row_of(0)) == 1 ? 2 : 1;
  decltype(row_of(0)) starts[kSide];
  for (int i = 0; i < kSide; ++i) starts[i] = row_of(smaller(i, rows - 1));
  pack<kRight>(depth, panel, [&](int64_t k, int i) BITSMITH_INLINE_LAMBDA {
    return pairs_along(starts[i] + k * kElements, depth - k);
  });
}

// Packs up to 16 columns of a matrix whose rows are the depth.
template <bool kRight>
void pack_columns(const float* from, int64_t stride, int64_t cols, int64_t depth, Panel& panel) {
  const auto row = [&](int64_t k)
                       BITSMITH_INLINE_LAMBDA { return k < depth ? load_some(from + k * stride, cols) : VecF{}; };
  pack<!kRight>(depth, panel, [&](int64_t k, int i) BITSMITH_INLINE_LAMBDA {
    return pairs_across(row(k + 2 * i), row(k + 2 * i + 1));
  });
}

#if defined(__AMX_BF16__)

// GCC's tile intrinsics do not tell the optimizer that they touch memory.
BITSMITH_INLINE void memory_barrier() { __asm__ volatile("" ::: "memory"); }

class TileRegisters {
 public:
  TileRegisters() {
    alignas(64) static constexpr struct {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } kConfig;
    _tile_loadconfig(&kConfig);
  }
  TileRegisters(const TileRegisters&) = delete;
  TileRegisters& operator=(const TileRegisters&) = delete;
  ~TileRegisters() { _tile_release(); }
};

// Two panels of each side give 32 × 32 sums, of which the first `height` rows are needed.
void multiply_panels(const Panel* left, const Panel* right, int64_t /*height*/, int64_t depth,
                     VecF (&sums)[2 * kSide][2]) {
  memory_barrier();
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (int64_t step = 0; step * kTileDepth < depth; ++step) {
    _tile_stream_loadd(4, left[0][step], 64);
    _tile_loadd(6, right[0][step], 64);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, right[1][step], 64);
    _tile_dpbf16ps(1, 4, 7);
    _tile_stream_loadd(5, left[1][step], 64);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }
  _tile_stored(0, &sums[0][0], 128);
  _tile_stored(1, &sums[0][1], 128);
  _tile_stored(2, &sums[kSide][0], 128);
  _tile_stored(3, &sums[kSide][1], 128);
  memory_barrier();
}

#else

struct TileRegisters {};

void multiply_panels(const Panel* left, const Panel* right, int64_t height, int64_t depth, VecF (&sums)[2 * kSide][2]) {
  constexpr int kRows = 8;
  for (int64_t top = 0; top < height; top += kRows) {
    VecF band[kRows][2] = {};
    for (int64_t step = 0; step * kTileDepth < depth; ++step) {
      const auto* rows = reinterpret_cast<const uint8_t*>(&left[top / kSide][step][top % kSide]);
      for (int pair = 0; pair < kSide; ++pair) {
        const VecF columns[2] = {right[0][step][pair], right[1][step][pair]};
        BITSMITH_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const auto value =
              (__m512bh)_mm512_set1_epi32(load<int32_t>(rows + sizeof(VecF) * r + sizeof(int32_t) * pair));
          band[r][0] = _mm512_dpbf16_ps(band[r][0], value, (__m512bh)columns[0]);
          band[r][1] = _mm512_dpbf16_ps(band[r][1], value, (__m512bh)columns[1]);
        }
      }
    }
    BITSMITH_UNROLL
    for (int r = 0; r < kRows; ++r) {
      sums[top + r][0] = band[r][0];
      sums[top + r][1] = band[r][1];
    }
  }
}

#endif

// c = alpha · left · right, or += the same, wherever j ≤ i + diagonal.
struct TiledProduct {
  Bf16Panels& panels;
  RowSet c;
  int64_t rows, cols, depth, diagonal;
  bool accumulate;
  float alpha;

  // Each packer takes (first row or column, their number, first k, depth, panel).
  template <class PackLeft, class PackRight>
  void run(const PackLeft& pack_left, const PackRight& pack_right) const {
    [[maybe_unused]] const TileRegisters registers;
    for (int64_t k = 0; k < depth; k += kDepth) {
      const int64_t part = smaller(kDepth, depth - k);
      for (int64_t i = 0; i < rows; i += kSide) pack_left(i, smaller(kSide, rows - i), k, part, panels.left[i / kSide]);
      for (int64_t first = 0; first < cols && first < rows + diagonal; first += kStripPanels * kSide) {
        const int64_t width = smaller(kStripPanels * kSide, cols - first);
        for (int64_t j = 0; j < width; j += kSide) {
          pack_right(first + j, smaller(kSide, width - j), k, part, panels.right[j / kSide]);
        }
        for (int64_t j = 0; j < width; j += 2 * kSide) {
          multiply_strip(&panels.right[j / kSide], first + j, part, accumulate || k > 0);
        }
      }
    }
  }

  // A panel past the edge holds stale values, whose sums are not read.
  void multiply_strip(const Panel* right, int64_t first, int64_t part, bool add) const {
    for (int64_t top = 0; top < rows; top += 2 * kSide) {
      const int64_t height = smaller(2 * kSide, rows - top);
      if (first >= top + height + diagonal) continue;
      for (int64_t r = 0; r < height; ++r) {
        for (int half = 0; half < 2; ++half) __builtin_prefetch(row_at<float>(c, top + r) + first + half * kSide, 1, 2);
      }
      multiply_panels(&panels.left[top / kSide], right, height, part, panels.sums);
      for (int64_t r = 0; r < height; ++r) {
        float* out = row_at<float>(c, top + r) + first;
        for (int64_t half = 0, left = cols - first; half < 2 && left > 0; ++half, left -= kSide, out += kSide) {
          store_some(out, fma(panels.sums[r][half], splat(alpha), add ? load_some(out, left) : VecF{}), left);
        }
      }
    }
  }
};

}  // namespace

void bf16_prompt(const ProductBlock& block) {
  const KernelWeight& weight = *block.weight;
  auto& panels = *static_cast<Bf16Panels*>(block.scratch);
  const auto pack_inputs = [&](int64_t first, int64_t count, int64_t k, int64_t depth, Panel& panel) {
    pack_rows<false>(count, depth, panel, [&](int64_t i) { return row_at<const float>(block.x, first + i) + k; });
  };
  const auto pack_weights = [&](int64_t first, int64_t count, int64_t k, int64_t depth, Panel& panel) {
    first += block.first;
    const int64_t first_byte = k * weight.row_bytes / weight.cols, bytes = depth * weight.row_bytes / weight.cols;
    const auto stored = [&](int64_t i) {
      return weight.values + smaller(first + i, weight.rows - 1) * weight.row_bytes + first_byte;
    };
    for (int64_t i = kSide; i < kSide + count; ++i) {
      for (int64_t offset = 0; offset < bytes; offset += 64) __builtin_prefetch(stored(i) + offset, 0, 2);
    }
    if (weight.type == DType::kBf16) return pack_rows<true>(count, depth, panel, stored);
    for (int64_t i = 0; i < count; ++i) avx512::decode(weight, first + i, k, depth, panels.decoded[i]);
    pack_rows<true>(count, depth, panel, [&](int64_t i) -> const float* { return panels.decoded[i]; });
  };
  TiledProduct{panels, block.y, block.tokens, block.count, weight.cols, block.count, block.accumulate, 1}.run(
      pack_inputs, pack_weights);
}

void bf16_gemm(const GemmBlock& block) {
  const auto packer = []<bool kRight>(const float* from, int64_t stride, bool along_depth) {
    return [=](int64_t first, int64_t count, int64_t k, int64_t depth, Panel& panel) {
      if (!along_depth) return pack_columns<kRight>(from + k * stride + first, stride, count, depth, panel);
      pack_rows<kRight>(count, depth, panel, [&](int64_t i) { return from + (first + i) * stride + k; });
    };
  };
  const RowSet c{reinterpret_cast<uint8_t*>(block.c), 4 * block.c_stride};
  TiledProduct{*static_cast<Bf16Panels*>(block.scratch),
               c,
               block.rows,
               block.cols,
               block.depth,
               block.diagonal,
               block.accumulate,
               block.alpha}
      .run(packer.operator()<false>(block.a, block.a_stride, !block.transpose_a),
           packer.operator()<true>(block.b, block.b_stride, block.transpose_b));
}

}  // namespace bitsmith::BITSMITH_ISA
