#pragma once

#include <span>
#include <vector>

#include "base/rows.h"

namespace bitsmith {

// Adds each column's sum of squares to `energy`.
void add_column_energy(ConstRows weights, std::span<double> energy);

// Factors for a matrix's columns, by which its inputs are then divided. The columns of a group share one step, so a
// column that is made larger is rounded more finely, and the others more coarsely. `rounding_costs` are the
// HessianFactor's. The factors' geometric mean is near 1.
std::vector<float> channel_scales(std::span<const float> rounding_costs, std::span<const double> column_energy);

// Either span may be empty.
void rescale(Rows weights, std::span<const float> column_factors, std::span<const float> row_divisors);

}  // namespace bitsmith
