#pragma once

#include <optional>

#include "model/weights.h"
#include "quant/hessian_factor.h"

// How much an error in the hidden rows matters in each direction, judged by the weights that will read them. Routers
// read few directions, and a small error along those swaps one expert for another.
namespace bitsmith {

// For the embedded rows, as the lower triangle of a positive definite matrix.
RowBuffer embedding_sensitivity(const ModelFiles& source, Backend& backend);

// For rows that meet the routers of `first_layer` and later. Nothing if no router is left.
std::optional<HessianFactor> router_sensitivity(const ModelFiles& source, int first_layer, Backend& backend);

}  // namespace bitsmith
