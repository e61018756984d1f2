#include "quant/channel_scales.h"

#include <algorithm>
#include <cmath>

namespace bitsmith {

void add_column_energy(ConstRows weights, std::span<double> energy) {
  for (int64_t row = 0; row < weights.rows; ++row) {
    for (int64_t j = 0; j < weights.cols; ++j) energy[j] += double{weights[row][j]} * weights[row][j];
  }
}

std::vector<float> channel_scales(std::span<const float> rounding_costs, std::span<const double> column_energy) {
  constexpr double kLargestLogScale = 2;
  std::vector<double> logs;
  double mean = 0;
  for (size_t j = 0; j < rounding_costs.size(); ++j) {
    logs.push_back(0.2 * std::log(rounding_costs[j]) - 0.3 * std::log(column_energy[j] + 1e-20));
    mean += logs.back() / static_cast<double>(rounding_costs.size());
  }
  std::vector<float> scales;
  scales.reserve(logs.size());
  for (const double log : logs) {
    scales.push_back(static_cast<float>(std::exp(std::clamp(log - mean, -kLargestLogScale, kLargestLogScale))));
  }
  return scales;
}

void rescale(Rows weights, std::span<const float> column_factors, std::span<const float> row_divisors) {
  for (int64_t row = 0; row < weights.rows; ++row) {
    float* values = weights[row];
    for (size_t j = 0; j < column_factors.size(); ++j) values[j] *= column_factors[j];
    if (row_divisors.empty()) continue;
    const float factor = 1 / row_divisors[row];
    for (int64_t j = 0; j < weights.cols; ++j) values[j] *= factor;
  }
}

}  // namespace bitsmith
