#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace bitsmith {

struct Estimate {
  double mean = 0;
  double standard_error = 0;  // NaN with fewer than two samples
};

// Of samples that are independent of each other.
Estimate estimate_mean(std::span<const double> samples);
// Interpolates between neighbours, as NumPy does. `sorted` is not empty.
double quantile(std::span<const double> sorted, double fraction);

// Two-sided p-value of Student's t test that the mean of `count` samples is zero. NaN without a standard error.
double t_test_p_value(Estimate estimate, int64_t count);
// Two-sided p-value of the exact McNemar test, from the answers that flipped each way.
double mcnemar_p_value(int64_t gained, int64_t lost);

}  // namespace bitsmith
