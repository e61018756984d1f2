#pragma once

#include "backend/backend.h"
#include "base/progress.h"
#include "blocks/tensor_info.h"

namespace bitsmith {

// Some rows of one matrix of a stack: the unit of streaming work. Tiles depend on the shape alone.
struct Tile {
  int64_t index, expert, first_row, rows;
};

// Tiles start at multiples of this, so that each holds whole FP8 blocks.
inline constexpr int64_t kTileRowStep = 128;

int64_t tile_rows(const TensorInfo& tensor);
int64_t tile_count(const TensorInfo& tensor);

// Calls task(tile, worker) on all threads. `progress`, if given, advances by the tensor's parameters.
void for_each_tile(const TensorInfo& tensor, ThreadPool& pool, Progress* progress,
                   FunctionRef<void(const Tile&, int)> task);

// Reads a tile of a mapped matrix, and takes it out of the resident set again.
void decode_and_release(const MatrixView& matrix, const Tile& tile, Rows out, Backend& backend);

}  // namespace bitsmith
