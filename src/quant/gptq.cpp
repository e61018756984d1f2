#include "quant/gptq.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "quant/group_tile.h"

namespace bitsmith {

namespace {

constexpr int64_t kPanelRows = 128;

using GptqGroup = ErrorFeedback::Group;

RowBuffer carry_from_later(const HessianFactor& factor, int64_t first, Backend& backend) {
  const int size = factor.group();
  RowBuffer carry(size, factor.inputs() - first - size);
  if (carry.cols() == 0) return carry;
  backend.gemm(factor.block_inverse(first),
               factor.upper().slice_rows(first, size).slice_cols(first + size, carry.cols()), carry, {});
  return carry;
}

// The search then minimizes a slightly different error, which costs next to nothing near the minimum.
void round_coupling(const float* row, int j, int size, GptqGroup& group) {
  float largest = std::numeric_limits<float>::min() * 128;
  for (int k = j + 1; k < size; ++k) largest = std::max(largest, std::abs(row[k] / row[j]));
  const float step = group.coupling_steps[j] = largest / 127;
  for (int k = j + 1; k < size; ++k) {
    const auto byte = static_cast<int8_t>(std::lrint(row[k] / row[j] / step));
    group.coupling_bytes[j * size + k] = byte;
    group.coupling[j * size + k] = step * static_cast<float>(byte);
  }
}

GptqGroup gptq_group(const HessianFactor& factor, int64_t first, Backend& backend) {
  const int size = factor.group();
  const size_t square = size_t{1} * size * size;
  const ConstRows rows = factor.upper().slice_rows(first, size);
  GptqGroup group{std::vector<float>(size),    std::vector<float>(square), std::vector<float>(size),
                  std::vector<int8_t>(square), std::vector<int>(size),     carry_from_later(factor, first, backend)};
  for (int j = 0; j < size; ++j) {
    const float* row = rows[j] + first;
    group.importance[j] = row[j] * row[j];
    round_coupling(row, j, size, group);
    group.slots[factor.order()[first + j] % size] = j;
  }
  const float largest = std::ranges::max(group.importance);
  for (float& importance : group.importance) importance /= largest;
  return group;
}

struct GptqJob {
  std::span<const int> order;
  std::span<const GptqGroup> groups;
  GroupKernels::Kernel search;
  Backend& backend;
  AffineMatrix& out;

  // `weights` become the rows of `out` from first_row on.
  void run_panel(ConstRows weights, int64_t first_row) const {
    const int64_t rows = weights.rows;
    // [place, row]: a weight until its group is rounded, and its error from then on.
    RowBuffer errors(weights.cols, round_up(rows, kTileRows));
    for (int64_t tile_row = 0; tile_row < rows; tile_row += kTileRows) {
      for (int64_t place = 0; place < weights.cols; ++place) {
        for (int64_t row = tile_row; row < std::min(rows, tile_row + kTileRows); ++row) {
          errors[place][row] = weights[row][order[place]];
        }
      }
    }
    RowBuffer best(out.spec.group, errors.cols());
    for (int64_t index = std::ssize(groups) - 1; index >= 0; --index) run_group(index, first_row, rows, errors, best);
  }

  void run_group(int64_t index, int64_t first_row, int64_t rows, Rows errors, Rows best) const {
    const GptqGroup& group = groups[index];
    const int size = out.spec.group;
    const Rows own = errors.slice_rows(index * size, size);
    copy_rows(own, best);
    if (group.carry.cols() > 0) {
      backend.gemm(group.carry, errors.slice_rows((index + 1) * size, group.carry.cols()), best,
                   {.accumulate = true, .bf16 = true});
    }
    const GroupProblem problem{size,
                               out.spec.bits,
                               out.scale_type,
                               group.importance.data(),
                               group.coupling.data(),
                               group.coupling_bytes.data(),
                               group.coupling_steps.data()};
    GroupTile tile;
    for (int64_t row = 0; row < rows; row += kTileRows) {
      for (int j = 0; j < size; ++j) std::copy_n(best[j] + row, kTileRows, tile.weights[j]);
      search(problem, tile);
      for (int j = 0; j < size; ++j) {
        float* error = own[j] + row;
        for (int lane = 0; lane < kTileRows; ++lane) {
          error[lane] -= tile.scales[lane] * tile.codes[j][lane] + tile.biases[lane];
        }
      }
      store_tile(tile, group.slots.data(), first_row + row, std::min<int64_t>(kTileRows, rows - row),
                 order[index * size] / size, out);
    }
  }
};

}  // namespace

ErrorFeedback::ErrorFeedback(const HessianFactor& factor, Backend& backend)
    : order_(factor.order().begin(), factor.order().end()), groups_(factor.inputs() / factor.group()) {
  backend.pool().parallel_for(std::ssize(groups_), [&](int64_t index, int) {
    groups_[index] = gptq_group(factor, index * factor.group(), backend);
  });
}

AffineMatrix gptq(ConstRows weights, int bits, DType scale_type, const ErrorFeedback& feedback, Backend& backend,
                  Isa isa) {
  BITSMITH_CHECK(weights.cols == std::ssize(feedback.order()));
  AffineMatrix out(weights.rows, weights.cols, {bits, feedback.group()}, scale_type);
  const GptqJob job{feedback.order(), feedback.groups(), group_kernels(isa).search, backend, out};
  const int64_t rows = std::clamp<int64_t>(weights.rows / backend.cuts_for_gemm() / 32 * 32, 32, kPanelRows);
  backend.pool().parallel_for(ceil_div(weights.rows, rows), [&](int64_t panel, int) {
    job.run_panel(weights.slice_rows(panel * rows, std::min(rows, weights.rows - panel * rows)), panel * rows);
  });
  return out;
}

}  // namespace bitsmith
