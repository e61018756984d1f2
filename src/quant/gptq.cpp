#include "quant/gptq.h"

#include <algorithm>

#include "base/error.h"
#include "quant/group_tile.h"

namespace bitsmith {

namespace {

constexpr int64_t kPanelRows = 128;

// One group's part of the factor, as the kernel takes it.
struct GptqGroup {
  std::vector<float> importance, coupling;
  std::vector<int> slots;  // the place of each column inside the group
  RowBuffer carry;         // [group, later places]: how their errors move this group's best weights
};

RowBuffer carry_from_later(const HessianFactor& factor, int64_t first, Backend& backend) {
  const int size = factor.group();
  RowBuffer carry(size, factor.inputs() - first - size);
  if (carry.cols() == 0) return carry;
  backend.gemm(factor.block_inverse(first),
               factor.upper().slice_rows(first, size).slice_cols(first + size, carry.cols()), carry, {});
  return carry;
}

GptqGroup gptq_group(const HessianFactor& factor, int64_t first, Backend& backend) {
  const int size = factor.group();
  const ConstRows rows = factor.upper().slice_rows(first, size);
  GptqGroup group{std::vector<float>(size), std::vector<float>(size_t{1} * size * size), std::vector<int>(size), {}};
  for (int j = 0; j < size; ++j) {
    const float* row = rows[j] + first;
    group.importance[j] = row[j] * row[j];
    for (int k = j + 1; k < size; ++k) group.coupling[j * size + k] = row[k] / row[j];
    group.slots[factor.order()[first + j] % size] = j;
  }
  const float largest = std::ranges::max(group.importance);
  for (float& importance : group.importance) importance /= largest;
  group.carry = carry_from_later(factor, first, backend);
  return group;
}

std::vector<GptqGroup> gptq_groups(const HessianFactor& factor, Backend& backend) {
  std::vector<GptqGroup> groups(factor.inputs() / factor.group());
  backend.pool().parallel_for(std::ssize(groups), [&](int64_t index, int) {
    groups[index] = gptq_group(factor, index * factor.group(), backend);
  });
  return groups;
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
    const GroupProblem problem{size, out.spec.bits, out.scale_type, group.importance.data(), group.coupling.data()};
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

AffineMatrix gptq(ConstRows weights, int bits, DType scale_type, const HessianFactor& factor, Backend& backend,
                  Isa isa) {
  BITSMITH_CHECK(weights.cols == factor.inputs());
  const std::vector<GptqGroup> groups = gptq_groups(factor, backend);
  AffineMatrix out(weights.rows, weights.cols, {bits, factor.group()}, scale_type);
  const GptqJob job{factor.order(), groups, group_kernels(isa).search, backend, out};
  backend.pool().parallel_for(ceil_div(weights.rows, kPanelRows), [&](int64_t panel, int) {
    const int64_t first = panel * kPanelRows;
    job.run_panel(weights.slice_rows(first, std::min(kPanelRows, weights.rows - first)), first);
  });
  return out;
}

}  // namespace bitsmith
