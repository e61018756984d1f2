#include "quant/quantizer.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "quant/exact_grid.h"
#include "quant/group_tile.h"

namespace bitsmith {

std::string_view method_name(Method method) {
  constexpr std::string_view kNames[] = {"rtn", "clip", "search", "calibrated"};
  return kNames[static_cast<int>(method)];
}

std::optional<Method> parse_method(std::string_view name) {
  for (const Method method : kAllMethods) {
    if (name == method_name(method)) return method;
  }
  return std::nullopt;
}

Quantized quantize_matrix(ConstRows weights, AffineSpec spec, DType scale_type, Method method,
                          std::span<const float> column_weights, Isa isa) {
  BITSMITH_CHECK(column_weights.empty() || std::ssize(column_weights) == weights.cols);
  const GroupKernels& kernels = group_kernels(isa);
  const auto kernel = method == Method::kRtn ? kernels.round : method == Method::kClip ? kernels.clip : kernels.search;
  Quantized result{AffineMatrix(weights.rows, weights.cols, spec, scale_type), {}};
  GroupProblem problem{spec.group, spec.bits, scale_type};
  GroupTile tile{};
  const bool keeps_grids = method == Method::kSearch || method == Method::kCalibrated;
  AffineMatrix kept(keeps_grids ? kTileRows : 0, weights.cols, spec, scale_type);
  for (int64_t first_row = 0; first_row < weights.rows; first_row += kTileRows) {
    const int64_t rows = std::min<int64_t>(kTileRows, weights.rows - first_row);
    std::array<std::optional<ErrorSums>, kTileRows> on_grid;
    for (int64_t lane = 0; keeps_grids && lane < rows; ++lane)
      on_grid[lane] = store_on_own_grid(weights.row(first_row + lane), lane, kept);
    const bool all_kept =
        std::all_of(on_grid.begin(), on_grid.begin() + rows, [](const auto& sums) { return sums.has_value(); });
    for (int64_t first_col = 0; !all_kept && first_col < weights.cols; first_col += spec.group) {
      for (int64_t lane = 0; lane < rows; ++lane) {
        const float* group = weights[first_row + lane] + first_col;
#pragma GCC unroll 8
        for (int j = 0; j < spec.group; ++j) tile.weights[j][lane] = group[j];
      }
      if (!column_weights.empty()) problem.importance = &column_weights[first_col];
      kernel(problem, tile);
      store_tile(tile, nullptr, first_row, rows, first_col / spec.group, result.matrix);
      for (int64_t lane = 0; lane < rows; ++lane) {
        if (!on_grid[lane]) result.sums += {tile.error[lane], tile.energy[lane]};
      }
    }
    for (int64_t lane = 0; lane < rows; ++lane) {
      if (!on_grid[lane]) continue;
      result.matrix.set_row(first_row + lane, kept, lane);
      result.sums += *on_grid[lane];
    }
  }
  return result;
}

}  // namespace bitsmith
