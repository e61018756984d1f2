#include "backend/cpu/product.h"
#include "base/error.h"

namespace bitsmith {

namespace {

struct GemmTile {
  int64_t top, left, rows, cols;
};

class GemmCall {
 public:
  GemmCall(const Cpu& cpu, ConstRows a, ConstRows b, Rows c, const GemmOptions& options)
      : cpu_(cpu), a_(a), b_(b), c_(c), options_(options), depth_(options.transpose_a ? a.rows : a.cols) {
    BITSMITH_CHECK(c.rows == (options.transpose_a ? a.cols : a.rows) &&
                   c.cols == (options.transpose_b ? b.rows : b.cols));
    BITSMITH_CHECK(depth_ == (options.transpose_b ? b.cols : b.rows));
  }

  void run() const {
    if (c_.rows == 0 || c_.cols == 0) return;
    if (depth_ == 0 && !options_.accumulate) fill_rows(c_, 0);
    if (depth_ == 0) return;
    switch (cpu_.rounding_for(options_.rounding)) {
      case Activations::kInt8: return in_integers(cpu_.integers.int8);
      case Activations::kInt16: return in_integers(cpu_.integers.int16);
      case Activations::kBf16: return in_floats(cpu_.kernels.bf16_gemm, 32);
      case Activations::kFloat: return in_floats(cpu_.kernels.gemm, 48);
    }
  }

 private:
  // Large tiles read their operands least often. They are halved until the threads have a few each.
  void for_each_tile(int64_t row_step, int64_t threads, FunctionRef<void(const GemmTile&)> visit) const {
    const int64_t wanted = (threads - 1) * (options_.lower_only ? 6 : 3);
    int64_t rows = 0, cols = 0;
    for (int64_t most_rows = kMaxBlockRows, most_cols = 1024;;
         most_cols > most_rows ? most_cols /= 2 : most_rows /= 3) {
      rows = even_part(c_.rows, most_rows, row_step);
      cols = even_part(c_.cols, most_cols, 64);
      if (ceil_div(c_.rows, rows) * ceil_div(c_.cols, cols) >= wanted || most_cols == 64) break;
    }
    const int64_t row_parts = ceil_div(c_.rows, rows), col_parts = ceil_div(c_.cols, cols);
    cpu_.pool.parallel_for(row_parts * col_parts, [&](int64_t task, int) {
      // From the bottom up, since the last rows of a triangle are the longest.
      const int64_t top = (row_parts - 1 - task / col_parts) * rows, left = task % col_parts * cols;
      const GemmTile tile{top, left, std::min(rows, c_.rows - top), std::min(cols, c_.cols - left)};
      if (!options_.lower_only || left < top + tile.rows) visit(tile);
    });
  }

  int64_t diagonal_of(const GemmTile& tile) const { return options_.lower_only ? tile.top - tile.left : c_.cols; }

  void in_floats(void (*kernel)(const GemmBlock&), int64_t row_step) const {
    const bool by_blas = cpu_.uses_blas(options_.rounding);
    for_each_tile(row_step, by_blas ? kCutsForBlas : cpu_.pool.width(), [&](const GemmTile& tile) {
      const GemmBlock block{options_.transpose_a ? a_.data + tile.top : a_[tile.top],
                            options_.transpose_b ? b_[tile.left] : b_.data + tile.left,
                            c_[tile.top] + tile.left,
                            a_.stride,
                            b_.stride,
                            c_.stride,
                            tile.rows,
                            tile.cols,
                            depth_,
                            options_.transpose_a,
                            options_.transpose_b,
                            options_.accumulate,
                            options_.alpha,
                            diagonal_of(tile),
                            product_scratch(0)};
      by_blas ? blas_gemm(cpu_.blas, block) : kernel(block);
    });
  }

  // Both operands are rounded once, a slab of the depth at a time, and all tiles share them.
  void in_integers(const LineKernels& kernels) const {
    constexpr int64_t kTaskLines = 64;
    const int64_t slab = kGemmBytesPerLine / line_bytes(kernels.bits) * kLineDepth;
    const int64_t left_lines = round_up(c_.rows, kTaskLines), lines = left_lines + round_up(c_.cols, kTaskLines);
    thread_local AlignedBuffer storage;
    auto* rounded = storage.reserve<uint8_t>(lines * kGemmBytesPerLine);
    const auto line_at = [&](int64_t part, int64_t line) {
      return rounded + (part * lines + line) * line_bytes(kernels.bits);
    };
    for (int64_t start = 0; start < depth_; start += slab) {
      const int64_t parts = ceil_div(std::min(slab, depth_ - start), kLineDepth), tasks = lines / kTaskLines;
      const auto depth_of = [&](int64_t part) { return std::min(kLineDepth, depth_ - start - part * kLineDepth); };
      cpu_.pool.parallel_for(parts * tasks, [&](int64_t task, int) {
        const int64_t part = task / tasks, line = task % tasks * kTaskLines, k = start + part * kLineDepth;
        const bool is_left = line < left_lines, are_rows = is_left ? !options_.transpose_a : options_.transpose_b;
        const ConstRows operand = is_left ? a_ : b_;
        const int64_t first = is_left ? line : line - left_lines;
        kernels.round({are_rows ? operand[first] + k : operand[k] + first, operand.stride,
                       std::min(kTaskLines, (is_left ? c_.rows : c_.cols) - first), depth_of(part), are_rows, is_left,
                       line_at(part, line)});
      });
      for_each_tile(kLineSet, cpu_.pool.width(), [&](const GemmTile& tile) {
        for (int64_t part = 0; part < parts; ++part) {
          kernels.multiply({line_at(part, tile.top), line_at(part, left_lines + tile.left),
                            row_set(c_.slice_rows(tile.top, tile.rows).slice_cols(tile.left, tile.cols)), tile.rows,
                            tile.cols, depth_of(part), options_.accumulate || start + part > 0, options_.alpha,
                            diagonal_of(tile)});
        }
      });
    }
  }

  const Cpu& cpu_;
  ConstRows a_, b_;
  Rows c_;
  const GemmOptions& options_;
  int64_t depth_;
};

}  // namespace

void cpu_gemm(const Cpu& cpu, ConstRows a, ConstRows b, Rows c, const GemmOptions& options) {
  GemmCall(cpu, a, b, c, options).run();
}

}  // namespace bitsmith
