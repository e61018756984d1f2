#include "eval/statistics.h"

#include <algorithm>
#include <boost/math/distributions/binomial.hpp>
#include <boost/math/distributions/students_t.hpp>
#include <cmath>
#include <limits>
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

double t_test_p_value(Estimate estimate, int64_t count) {
  if (std::isnan(estimate.standard_error)) return estimate.standard_error;
  if (estimate.mean == 0) return 1;
  const boost::math::students_t distribution(static_cast<double>(count - 1));
  return 2 * cdf(distribution, -std::abs(estimate.mean) / estimate.standard_error);
}

double mcnemar_p_value(int64_t gained, int64_t lost) {
  const boost::math::binomial distribution(static_cast<double>(gained + lost), 0.5);
  return std::min(2 * cdf(distribution, static_cast<double>(std::min(gained, lost))), 1.0);
}

}  // namespace bitsmith
