// Float products on the integer units. Each row of the left operand and each column of the right one, a *line*, is
// rounded to 16 or 8 bits with one step for every kLineDepth values, so a sum needs no float work until its end.
#include "backend/cpu/kernels/pairs.h"
#include "backend/cpu/kernels/quads.h"

namespace bitsmith::BITSMITH_ISA {

namespace {

constexpr int kLineRows = kLanes == 16 ? 8 : 4, kLineVectors = kLanes == 4 ? 4 : 2;
constexpr int64_t kLineCols = int64_t{kLineVectors} * kLanes;
// Two lines of this length, in steps, have a product that fits in 31 bits.
constexpr float kLongestLine = 46'000;
// VNNI takes the left bytes unsigned.
#if defined(__AVX512VNNI__)
constexpr int kLeftByteOffset = 128;
#else
constexpr int kLeftByteOffset = 0;
#endif

// One line in each lane. A lane holds the values that lie kLanes apart in the depth.
template <int kBits>
struct LinePanel {
  static constexpr int kPacked = 32 / kBits;
  static constexpr int64_t kRun = int64_t{kPacked} * kLanes;

  VecI codes[kLineDepth / kPacked];
  VecF steps;
  VecI start;  // of a sum, to take the left offset out again
};
static_assert(sizeof(LinePanel<8>) == kLanes * line_bytes(8) && sizeof(LinePanel<16>) == kLanes * line_bytes(16));

// A value that is not finite reaches the step through the squares.
template <int kBits>
BITSMITH_INLINE VecF line_steps(VecF largest, VecF squares) {
  VecF by_length;
  for (int i = 0; i < kLanes; ++i) by_length[i] = __builtin_sqrtf(squares[i] + 1e-36F) * (1 / kLongestLine);
  const VecF by_largest = largest * (1.F / ((1 << (kBits - 1)) - 1));
  return by_largest > by_length ? by_largest : by_length;
}

template <int kBits, class ValueOf>
BITSMITH_INLINE VecF round_and_join(VecF inverse, const ValueOf& value_of) {
  VecU joined{};
  BITSMITH_UNROLL
  for (int part = 0; part < 32 / kBits; ++part) {
    joined |= ((VecU)round_to_int(value_of(part) * inverse) & ((1U << kBits) - 1)) << (part * kBits);
  }
  return (VecF)joined;
}

// Lines that are rows of `line_of`. Lanes past `count` repeat the last.
template <int kBits, class LineOf>
void round_rows(int64_t count, int64_t depth, LinePanel<kBits>& panel, const LineOf& line_of) {
  const float* lines[kLanes];
  VecF largest[kLanes], squares[kLanes];
  for (int i = 0; i < kLanes; ++i) {
    lines[i] = line_of(smaller(i, count - 1));
    VecF high[2] = {}, sums[2] = {};
    const auto add = [&](int half, VecF value) BITSMITH_INLINE_LAMBDA {
      high[half] = max(high[half], abs(value));
      sums[half] = fma(value, value, sums[half]);
    };
    int64_t k = 0;
    for (; k + 2 * kLanes <= depth; k += 2 * kLanes) {
      add(0, load(lines[i] + k));
      add(1, load(lines[i] + k + kLanes));
    }
    for (; k < depth; k += kLanes) add(0, load_some(lines[i] + k, depth - k));
    largest[i] = max(high[0], high[1]);
    squares[i] = sums[0] + sums[1];
  }
  transpose(largest);
  transpose(squares);
  for (int i = 1; i < kLanes; ++i) {
    largest[0] = max(largest[0], largest[i]);
    squares[0] += squares[i];
  }
  panel.steps = line_steps<kBits>(largest[0], squares[0]);
  const VecF inverse = 1.F / panel.steps;
  const auto round_run = [&](int64_t k, const auto& load_part) BITSMITH_INLINE_LAMBDA {
    VecF square[kLanes];
    BITSMITH_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      square[i] = round_and_join<kBits>(
          splat(inverse[i]), [&](int part) BITSMITH_INLINE_LAMBDA { return load_part(lines[i], k + part * kLanes); });
    }
    transpose(square);
    BITSMITH_UNROLL
    for (int i = 0; i < kLanes; ++i) panel.codes[k / panel.kPacked + i] = (VecI)square[i];
  };
  int64_t k = 0;
  for (; k + panel.kRun <= depth; k += panel.kRun) {
    round_run(k, [](const float* line, int64_t at) BITSMITH_INLINE_LAMBDA { return load(line + at); });
  }
  if (k == depth) return;
  round_run(k, [&](const float* line, int64_t at) { return at < depth ? load_some(line + at, depth - at) : VecF{}; });
}

template <int kBits>
void round_columns(const float* from, int64_t stride, int64_t count, int64_t depth, LinePanel<kBits>& panel) {
  VecF values[kLineDepth], largest{}, squares{};
  for (int64_t k = 0; k < depth; ++k) {
    __builtin_prefetch(from + k * stride + 32, 0, 2);
    values[k] = load_some(from + k * stride, count);
    largest = max(largest, abs(values[k]));
    squares += values[k] * values[k];
  }
  for (int64_t k = depth; k % panel.kRun != 0; ++k) values[k] = VecF{};
  panel.steps = line_steps<kBits>(largest, squares);
  const VecF inverse = 1.F / panel.steps;
  for (int64_t k = 0; k < depth; k += panel.kRun) {
    for (int i = 0; i < kLanes; ++i) {
      panel.codes[k / panel.kPacked + i] = (VecI)round_and_join<kBits>(
          inverse, [&](int part) BITSMITH_INLINE_LAMBDA { return values[k + part * kLanes + i]; });
    }
  }
}

template <int kBits>
constexpr int64_t vectors_of(int64_t depth) {
  return (depth + LinePanel<kBits>::kRun - 1) / LinePanel<kBits>::kRun * kLanes;
}

template <int kBits>
BITSMITH_INLINE VecI add_dot(VecI sum, VecI left, VecI right) {
#if defined(__AVX512VNNI__) || defined(__ARM_FEATURE_DOTPROD)
  if constexpr (kBits == 8) return dot_bytes(sum, left, right);
#endif
  PairSums pairs{sum};
  pairs.add((VecShorts)left, (VecShorts)right);
  return pairs.total();
}

template <int kBits>
void round_lines_to(const LineBlock& block) {
  auto* panel = static_cast<LinePanel<kBits>*>(block.to);
  for (int64_t first = 0; first < block.count; first += kLanes, ++panel) {
    const int64_t count = smaller(kLanes, block.count - first);
    if (block.are_rows) {
      round_rows(count, block.depth, *panel, [&](int64_t i) { return block.from + (first + i) * block.stride; });
    } else {
      round_columns(block.from + first, block.stride, count, block.depth, *panel);
    }
    if constexpr (kBits == 8 && kLeftByteOffset != 0) {
      const auto offsets = (VecI)(VecU{} + 0x01010101U * kLeftByteOffset);
      VecI sums{};
      for (int64_t i = 0; i < vectors_of<kBits>(block.depth); ++i) {
        if (block.is_left) {
          panel->codes[i] ^= offsets;
        } else {
          sums = add_dot<kBits>(sums, offsets, panel->codes[i]);
        }
      }
      panel->start = -sums;
    }
  }
}

// kLineRows rows from `top` on, by kLineCols columns from `first` on. Panels past the last column are not read.
template <int kBits>
__attribute__((noinline)) void multiply_line_tile(const LineProduct& product, int64_t top, int64_t first) {
  const auto& left = static_cast<const LinePanel<kBits>*>(product.left)[top / kLanes];
  const int64_t rows = smaller(kLineRows, product.rows - top), cols = product.cols - first;
  const LinePanel<kBits>* right[kLineVectors];
  VecI sums[kLineRows][kLineVectors];
  BITSMITH_UNROLL
  for (int v = 0; v < kLineVectors; ++v) {
    right[v] = static_cast<const LinePanel<kBits>*>(product.right) + (first + smaller(v * kLanes, cols - 1)) / kLanes;
    BITSMITH_UNROLL
    for (int r = 0; r < kLineRows; ++r) {
      sums[r][v] = kBits == 8 && kLeftByteOffset != 0 ? right[v]->start : VecI{};
      __builtin_prefetch(row_at<float>(product.c, top + smaller(r, rows - 1)) + first + v * kLanes, 1);
    }
  }
  const auto* lanes = reinterpret_cast<const uint8_t*>(left.codes) + sizeof(int32_t) * (top % kLanes);
  for (int64_t i = 0, end = vectors_of<kBits>(product.depth); i < end; ++i, lanes += sizeof(VecI)) {
    VecI columns[kLineVectors];
    BITSMITH_UNROLL
    for (int v = 0; v < kLineVectors; ++v) columns[v] = right[v]->codes[i];
    BITSMITH_UNROLL
    for (int r = 0; r < kLineRows; ++r) {
      const VecI row = VecI{} + load<int32_t>(lanes + sizeof(int32_t) * r);
      BITSMITH_UNROLL
      for (int v = 0; v < kLineVectors; ++v) sums[r][v] = add_dot<kBits>(sums[r][v], row, columns[v]);
    }
  }
  BITSMITH_UNROLL
  for (int r = 0; r < kLineRows; ++r) {
    if (r >= rows) break;
    const float step = left.steps[top % kLanes + r] * product.alpha;
    BITSMITH_UNROLL
    for (int v = 0; v < kLineVectors; ++v) {
      const int64_t count = cols - v * kLanes;
      if (count <= 0) break;
      float* out = row_at<float>(product.c, top + r) + first + v * kLanes;
      const VecF before = product.accumulate ? load_some(out, count) : VecF{};
      store_some(out, fma(to_float(sums[r][v]) * step, right[v]->steps, before), count);
    }
  }
}

template <int kBits>
void multiply_lines_of(const LineProduct& product) {
  for (int64_t first = 0; first < product.cols; first += kLineCols) {
    const int64_t above = first > product.diagonal ? (first - product.diagonal) / kLineRows * kLineRows : 0;
    for (int64_t top = above; top < product.rows; top += kLineRows) multiply_line_tile<kBits>(product, top, first);
  }
}

#if defined(__AVX512VNNI__)
constexpr auto decode_row = avx512::decode;
#else
constexpr auto decode_row = decode;
#endif

struct PromptPanels {
  LinePanel<16> inputs[kMaxBlockRows / kLanes], weights[kLineVectors];
  float decoded[kLanes][kLineDepth + 16];
};
static_assert(sizeof(PromptPanels) <= kProductScratchBytes);

[[maybe_unused]] void int16_prompt(const ProductBlock& block) {
  const KernelWeight& weight = *block.weight;
  auto& panels = *static_cast<PromptPanels*>(block.scratch);
  for (int64_t k = 0; k < weight.cols; k += kLineDepth) {
    const int64_t depth = smaller(kLineDepth, weight.cols - k);
    const int64_t first_byte = k * weight.row_bytes / weight.cols, bytes = depth * weight.row_bytes / weight.cols;
    for (int64_t t = 0; t < block.tokens; t += kLanes) {
      round_rows(smaller(kLanes, block.tokens - t), depth, panels.inputs[t / kLanes],
                 [&](int64_t i) { return row_at<const float>(block.x, t + i) + k; });
    }
    for (int64_t first = 0; first < block.count; first += kLineCols) {
      const int64_t cols = smaller(kLineCols, block.count - first);
      for (int64_t i = 0; i < cols; i += kLanes) {
        const int64_t rows = smaller(kLanes, cols - i);
        for (int64_t r = 0; r < rows; ++r) {
          const int64_t row = block.first + first + i + r;
          const uint8_t* ahead = weight.values + smaller(row + kLineCols, weight.rows - 1) * weight.row_bytes;
          for (int64_t offset = 0; offset < bytes; offset += 64) __builtin_prefetch(ahead + first_byte + offset, 0, 2);
          decode_row(weight, row, k, depth, panels.decoded[r]);
        }
        round_rows(rows, depth, panels.weights[i / kLanes], [&](int64_t r) { return &panels.decoded[r][0]; });
      }
      const RowSet y{block.y.base + first * sizeof(float), block.y.stride, block.y.index};
      multiply_lines_of<16>(
          {panels.inputs, panels.weights, y, block.tokens, cols, depth, block.accumulate || k > 0, 1, cols});
    }
  }
}

}  // namespace

// Each width is offered only where it is faster than the next wider one.
IntegerProducts integer_products() {
  IntegerProducts products{};
#if defined(__AVX2__)
  products.int16 = {round_lines_to<16>, multiply_lines_of<16>, 16};
  products.int16_prompt = int16_prompt;
#endif
#if defined(__AVX512VNNI__) || defined(__ARM_FEATURE_DOTPROD)
  products.int8 = {round_lines_to<8>, multiply_lines_of<8>, 8};
#endif
  return products;
}

}  // namespace bitsmith::BITSMITH_ISA
