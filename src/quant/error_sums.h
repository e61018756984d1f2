#pragma once

#include "quant/quantizer.h"

namespace bitsmith {

// `changed` against `original`, which have one shape.
ErrorSums compare_rows(ConstRows original, ConstRows changed);
// What storing the values as `type` costs.
ErrorSums rounding_error(ConstRows values, DType type);
// The nearest values that `type` holds.
void round_rows(ConstRows values, DType type, Rows rounded);

}  // namespace bitsmith
