#pragma once

#include "format/affine.h"
#include "quant/group_kernels.h"

namespace bitsmith {

// Packs the first `rows` lanes of a finished tile into one group of `out`.
// Column j of the group takes the tile's codes[slots[j]], or codes[j] if `slots` is null.
void store_tile(const GroupTile& tile, const int* slots, int64_t first_row, int64_t rows, int64_t group,
                AffineMatrix& out);

}  // namespace bitsmith
