#pragma once

#include "quant/hessian_factor.h"
#include "quant/quantizer.h"

namespace bitsmith {

// GPTQ: rounds each row so that its error e costs little under e H eᵀ: every rounding error is made up for by the
// inputs that are still to be rounded. A group's grid is chosen when its turn comes, as the best of many, each tried
// with feedback inside the group. The group size is the factor's. Rows are shared out over the back end's threads.
AffineMatrix gptq(ConstRows weights, int bits, DType scale_type, const HessianFactor& factor, Backend& backend,
                  Isa isa = active_isa());

}  // namespace bitsmith
