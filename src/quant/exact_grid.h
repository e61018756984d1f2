#pragma once

#include <optional>

#include "quant/quantizer.h"

namespace bitsmith {

// The weights of a QAT or int4 release already take a few evenly spaced values in each group. A search that tries
// ranges would seldom hit that grid, and error feedback would leave it.

// If every group of `weights` lies on a grid that out.spec can hold, but for the rounding of the source's own number
// format, stores them so as row `row` of `out` and returns their errors. Other weights are turned down within their
// first group.
std::optional<ErrorSums> store_on_own_grid(std::span<const float> weights, int64_t row, AffineMatrix& out);

// Whether that holds for every row.
bool lies_on_grid(ConstRows weights, AffineSpec spec);

}  // namespace bitsmith
