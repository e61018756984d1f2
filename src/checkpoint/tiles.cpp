#include "checkpoint/tiles.h"

#include <algorithm>

namespace bitsmith {

int64_t tile_rows(const TensorInfo& tensor) {
  constexpr int64_t kTileValues = 1 << 18;  // as floats, about what a core's cache holds
  return std::min(tensor.rows, round_up(ceil_div(kTileValues, tensor.cols), kTileRowStep));
}

int64_t tile_count(const TensorInfo& tensor) { return tensor.count * ceil_div(tensor.rows, tile_rows(tensor)); }

void for_each_tile(const TensorInfo& tensor, ThreadPool& pool, Progress* progress,
                   FunctionRef<void(const Tile&, int)> task) {
  const int64_t step = tile_rows(tensor), per_matrix = ceil_div(tensor.rows, step);
  pool.parallel_for(tile_count(tensor), [&](int64_t index, int worker) {
    const int64_t first_row = index % per_matrix * step;
    const Tile tile{index, index / per_matrix, first_row, std::min(step, tensor.rows - first_row)};
    task(tile, worker);
    if (progress) progress->advance(tile.rows * tensor.cols);
  });
}

void decode_and_release(const MatrixView& matrix, const Tile& tile, Rows out, Backend& backend) {
  backend.decode(matrix, tile.first_row, out);
  release_mapped(matrix.slice_rows(tile.first_row, tile.rows));
}

}  // namespace bitsmith
