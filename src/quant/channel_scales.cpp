#include "quant/channel_scales.h"

#include <algorithm>
#include <cmath>

namespace bitsmith {

namespace {

// Both would be 1/4 if a group's step followed its mean square. It follows the extremes, so weaker scaling is better.
constexpr double kCostPower = 0.1, kEnergyPower = 0.15;
constexpr double kLargestLogScale = 2;

}  // namespace

void add_column_energy(ConstRows weights, std::span<double> energy) {
  for (int64_t row = 0; row < weights.rows; ++row) {
    for (int64_t j = 0; j < weights.cols; ++j) energy[j] += double{weights[row][j]} * weights[row][j];
  }
}

std::vector<float> channel_scales(std::span<const float> rounding_costs, std::span<const double> column_energy) {
  std::vector<double> logs;
  double mean = 0;
  for (size_t j = 0; j < rounding_costs.size(); ++j) {
    logs.push_back(kCostPower * std::log(rounding_costs[j]) - kEnergyPower * std::log(column_energy[j] + 1e-20));
    mean += logs.back() / static_cast<double>(rounding_costs.size());
  }
  std::vector<float> scales(logs.size(), 1);
  if (!std::isfinite(mean)) return scales;
  for (size_t j = 0; j < logs.size(); ++j) {
    scales[j] = static_cast<float>(std::exp(std::clamp(logs[j] - mean, -kLargestLogScale, kLargestLogScale)));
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
