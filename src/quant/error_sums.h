#pragma once

#include <vector>

#include "base/thread_pool.h"
#include "quant/quantizer.h"

namespace bitsmith {

// `changed` against `original`, which have one shape.
ErrorSums compare_rows(ConstRows original, ConstRows changed);
// Each row's sum of squares, or 1e30 if that is larger or NaN.
std::vector<float> row_energies(ConstRows values, ThreadPool& pool);
// What storing the values as `type` costs.
ErrorSums rounding_error(ConstRows values, DType type);
// The nearest values that `type` holds.
void round_rows(ConstRows values, DType type, Rows rounded);

}  // namespace bitsmith
