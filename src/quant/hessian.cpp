#include "quant/hessian.h"

#include <algorithm>
#include <cmath>

namespace bitsmith {

namespace {

// Each thing that an estimate is shrunk toward counts as this many tokens for each input.
constexpr double kPriorTokens = 1, kDiagonalTokens = 0.2, kFloorTokens = 0.1;
// Of the typical input's energy, added however many tokens there are.
constexpr double kDamping = 0.01;
// Keeps inputs that always move together from being singular in float32.
constexpr float kRoundingMargin = 1.001F;

}  // namespace

void Hessian::add(ConstRows x, std::span<const float> weights, Backend& backend) {
  backend.gemm(x, x, sum_, {.transpose_a = true, .accumulate = true, .lower_only = true});
  for (const double weight : weights) {
    weight_ += weight;
    squared_weight_ += weight * weight;
  }
}

double Hessian::mean_energy() const {
  double trace = 0;
  for (int64_t i = 0; i < inputs(); ++i) trace += sum_[i][i];
  return trace / static_cast<double>(inputs());
}

bool Hessian::informative() const {
  const double energy = mean_energy();
  return energy > 1e-25 && energy < 1e30;
}

RowBuffer Hessian::estimate(const Hessian* prior) const {
  const auto width = static_cast<double>(inputs());
  const double energy = mean_energy();
  double tokens = effective_tokens();
  float own_share = 1, prior_share = 0;
  if (prior != nullptr) {
    const double borrowed = kPriorTokens * width;
    const double share = borrowed / (borrowed + tokens);
    own_share = static_cast<float>(1 - share);
    prior_share = static_cast<float>(share * energy / prior->mean_energy());
    tokens = 1 / ((1 - share) * (1 - share) / tokens + share * share / prior->effective_tokens());
  }
  const auto kept = static_cast<float>(tokens / (tokens + kDiagonalTokens * width));
  RowBuffer result(inputs(), inputs());
  std::vector<float> diagonal(inputs());
  for (int64_t i = 0; i < inputs(); ++i) {
    for (int64_t j = 0; j <= i; ++j) {
      result[i][j] = own_share * sum_[i][j] + (prior != nullptr ? prior_share * prior->sum_[i][j] : 0);
    }
    diagonal[i] = result[i][i];
  }
  // The median, unlike the mean, ignores the few huge channels that trained models have.
  std::ranges::nth_element(diagonal, diagonal.begin() + inputs() / 2);
  const double typical = std::max<double>(diagonal[inputs() / 2], energy * 1e-3);
  const auto floor = static_cast<float>(typical * (kDamping + kFloorTokens * width / tokens));
  for (int64_t i = 0; i < inputs(); ++i) result[i][i] = result[i][i] * kRoundingMargin / kept + floor;
  return result;
}

}  // namespace bitsmith
