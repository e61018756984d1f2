#pragma once

#include "format/matrix.h"

namespace bitsmith {

// decode_rows for this form. A group index that names no group is an error.
void decode_packed_ints(const PackedInts& matrix, int64_t first_row, Rows out);

}  // namespace bitsmith
