#include "quant/hessian.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "quant/median.h"

namespace bitsmith {

namespace {

// A prior counts as this many tokens for each input.
constexpr double kPriorTokens = 1;
// Of the typical input's energy, added however many tokens there are.
constexpr double kDamping = 0.01;
// Keeps inputs that always move together from being singular in float32.
constexpr float kRoundingMargin = 1.001F;

}  // namespace

std::vector<Hessian> Hessian::of_choices(DeviceRows& x, int64_t inputs, std::span<const WeightedRows> choices) {
  std::vector<Hessian> hessians;
  std::vector<Rows> sums;
  for (const WeightedRows& choice : choices) {
    hessians.emplace_back(inputs).count(choice.weights);
    sums.push_back(hessians.back().sum_.values());
  }
  x.add_squares(choices, sums);
  return hessians;
}

void Hessian::add(ConstRows x, std::span<const float> weights, Backend& backend) {
  sum_.add(x, x, backend);
  count(weights);
}

void Hessian::count(std::span<const float> weights) {
  for (const double weight : weights) {
    weight_ += weight;
    squared_weight_ += weight * weight;
  }
}

double Hessian::mean_energy() const {
  double trace = 0;
  for (int64_t i = 0; i < inputs(); ++i) trace += sum()[i][i];
  return trace / static_cast<double>(inputs());
}

bool Hessian::informative() const {
  const double energy = inputs() > 0 ? mean_energy() : 0;
  return energy > 1e-25 && energy < 1e30;
}

RowBuffer Hessian::estimate(double shrinkage, const Hessian* prior, ThreadPool& pool) const {
  const auto width = static_cast<double>(inputs());
  const double energy = mean_energy();
  double tokens = effective_tokens();
  float own_share = 1, prior_share = 0;
  if (prior != nullptr && !prior->informative()) prior = nullptr;
  if (prior != nullptr) {
    const double borrowed = kPriorTokens * width;
    const double share = borrowed / (borrowed + tokens);
    own_share = static_cast<float>(1 - share);
    prior_share = static_cast<float>(share * energy / prior->mean_energy());
    tokens = 1 / ((1 - share) * (1 - share) / tokens + share * share / prior->effective_tokens());
  }
  RowBuffer result;
  result.resize(inputs(), inputs());
  pool.for_each_row(inputs(), inputs(), [&](int64_t i) {
    const float *own = sum()[i], *other = prior != nullptr ? prior->sum()[i] : own;
    float* row = result[i];
    for (int64_t j = 0; j <= i; ++j) row[j] = own_share * own[j] + prior_share * other[j];
    std::fill(row + i + 1, row + inputs(), 0);
  });
  const double typical = std::max(typical_energy(result), energy * 1e-3);
  // Half of the diagonal matrix is the estimate's own diagonal, and half is the same for every input.
  const double half = shrinkage / 2 * width / tokens;
  const auto growth = static_cast<float>(kRoundingMargin + half),
             floor = static_cast<float>(typical * (kDamping + half));
  for (int64_t i = 0; i < inputs(); ++i) result[i][i] = result[i][i] * growth + floor;
  return result;
}

double typical_energy(ConstRows hessian) {
  std::vector<float> diagonal(hessian.rows);
  for (int64_t i = 0; i < hessian.rows; ++i) diagonal[i] = hessian[i][i];
  return median(std::move(diagonal));
}

}  // namespace bitsmith
