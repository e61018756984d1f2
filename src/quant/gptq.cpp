#include "quant/gptq.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "quant/group_tile.h"

namespace bitsmith {

namespace {

constexpr int64_t kPanelRows = 256, kBand = ErrorFeedback::kBand;

using GptqGroup = ErrorFeedback::Group;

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

GptqGroup gptq_group(const HessianFactor& factor, int64_t first) {
  const int size = factor.group();
  const size_t square = size_t{1} * size * size;
  const ConstRows rows = factor.upper().slice_rows(first, size);
  GptqGroup group{std::vector<float>(size), std::vector<float>(square), std::vector<float>(size),
                  std::vector<int8_t>(square), std::vector<int>(size)};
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
  const ErrorFeedback& feedback;
  std::span<const int> order;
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
    RowBuffer best;
    for (int64_t first = (weights.cols - 1) / kBand * kBand; first >= 0; first -= kBand) {
      const ConstRows carry = feedback.carry(first / kBand);
      const int64_t size = out.spec.group, places = carry.rows;
      copy_rows(errors.view().slice_rows(first, places), best.resize(places, errors.cols()));
      const auto add_errors = [&](int64_t place, int64_t end, int64_t until, Activations rounding) {
        backend.gemm(carry.slice_rows(place, end - place).slice_cols(end, until - end),
                     errors.view().slice_rows(first + end, until - end), best.view().slice_rows(place, end - place),
                     {.accumulate = true, .rounding = rounding});
      };
      add_errors(0, places, carry.cols, Activations::kInt8);
      for (int64_t place = places - size; place >= 0; place -= size) {
        add_errors(place, place + size, places, Activations::kBf16);
        run_group((first + place) / size, first_row, rows, best.view().slice_rows(place, size),
                  errors.view().slice_rows(first + place, size));
      }
    }
  }

  void run_group(int64_t index, int64_t first_row, int64_t rows, ConstRows best, Rows own) const {
    const GptqGroup& group = feedback.groups()[index];
    const int size = out.spec.group;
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
    : order_(factor.order().begin(), factor.order().end()),
      groups_(factor.inputs() / factor.group()),
      carries_(ceil_div(factor.inputs(), kBand)) {
  const int64_t size = factor.group(), inputs = factor.inputs();
  BITSMITH_CHECK(kBand % size == 0);
  for (int64_t first = 0; first < inputs; first += kBand) {
    carries_[first / kBand].resize(std::min(kBand, inputs - first), inputs - first);
  }
  backend.pool().parallel_for(std::ssize(groups_), [&](int64_t index, int) {
    const int64_t first = index * size, place = first % kBand, later = inputs - first - size;
    groups_[index] = gptq_group(factor, first);
    backend.gemm(factor.block_inverse(first), factor.upper().slice_rows(first, size).slice_cols(first + size, later),
                 carries_[first / kBand].view().slice_rows(place, size).slice_cols(place + size, later), {});
  });
}

AffineMatrix gptq(ConstRows weights, int bits, DType scale_type, const ErrorFeedback& feedback, Backend& backend,
                  Isa isa) {
  BITSMITH_CHECK(weights.cols == std::ssize(feedback.order()));
  AffineMatrix out(weights.rows, weights.cols, {bits, feedback.group()}, scale_type);
  const GptqJob job{feedback, feedback.order(), group_kernels(isa).search, backend, out};
  const int64_t rows = std::clamp<int64_t>(weights.rows / backend.cuts_for_gemm() / 32 * 32, 32, kPanelRows);
  backend.pool().parallel_for(ceil_div(weights.rows, rows), [&](int64_t panel, int) {
    job.run_panel(weights.slice_rows(panel * rows, std::min(rows, weights.rows - panel * rows)), panel * rows);
  });
  return out;
}

}  // namespace bitsmith
