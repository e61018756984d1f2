#include "eval/statistics.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>

namespace bitsmith {

Estimate estimate_mean(std::span<const double> samples) {
  const auto count = static_cast<double>(samples.size());
  const double mean = std::accumulate(samples.begin(), samples.end(), 0.0) / count;
  if (samples.size() < 2) return {mean, std::numeric_limits<double>::quiet_NaN()};
  double squares = 0;
  for (const double sample : samples) squares += (sample - mean) * (sample - mean);
  return {mean, std::sqrt(squares / (count - 1) / count)};
}

double quantile(std::span<const double> sorted, double fraction) {
  const double place = fraction * static_cast<double>(sorted.size() - 1);
  const auto below = static_cast<size_t>(place);
  return std::lerp(sorted[below], sorted[std::min(below + 1, sorted.size() - 1)], place - static_cast<double>(below));
}

// For whole degrees of freedom the distribution is a finite series in the cosine of atan(t / √degrees).
double t_test_p_value(Estimate estimate, int64_t count) {
  if (std::isnan(estimate.standard_error)) return estimate.standard_error;
  if (estimate.mean == 0) return 1;
  const int64_t degrees = count - 1;
  const double angle = std::atan2(std::abs(estimate.mean), estimate.standard_error * std::sqrt(degrees));
  const double cosine = std::cos(angle);
  const bool odd = degrees % 2 == 1;
  double series = 0;
  double term = odd ? cosine : 1;
  for (int64_t power = degrees % 2; power <= degrees - 2; power += 2) {
    series += term;
    term *= cosine * cosine * static_cast<double>(power + 1) / static_cast<double>(power + 2);
  }
  const double inside = odd ? (angle + std::sin(angle) * series) * 2 / std::numbers::pi : std::sin(angle) * series;
  return std::clamp(1 - inside, 0.0, 1.0);
}

double mcnemar_p_value(int64_t gained, int64_t lost) {
  const int64_t flips = gained + lost;
  double log_term = -static_cast<double>(flips) * std::numbers::ln2;
  double tail = 0;
  for (int64_t k = 0; k <= std::min(gained, lost); ++k) {
    tail += std::exp(log_term);
    log_term += std::log(static_cast<double>(flips - k) / static_cast<double>(k + 1));
  }
  return std::min(2 * tail, 1.0);
}

}  // namespace bitsmith
