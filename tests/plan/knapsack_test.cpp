#include "plan/knapsack.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

namespace bitsmith {
namespace {

double least_loss(std::span<const KnapsackItem> items, KnapsackLimits limits) {
  if (limits.bytes < 0 || limits.decode_bytes < 0) return HUGE_VAL;
  if (items.empty()) return 0;
  double least = HUGE_VAL;
  for (const auto& [bytes, decode_bytes, loss] : items.front()) {
    least = std::min(least,
                     loss + least_loss(items.subspan(1), {limits.bytes - bytes, limits.decode_bytes - decode_bytes}));
  }
  return least;
}

TEST(Knapsack, StaysWithinTheLimitsAndNearTheBestOfAllChoices) {
  std::mt19937 random(5);
  double excess_with_two_limits = 0;
  constexpr int kTrials = 40;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::vector<KnapsackItem> items(7);
    KnapsackLimits limits{0, 0};
    for (KnapsackItem& item : items) {
      const auto size = static_cast<int64_t>(32 * (1 + random() % 100'000));
      const int64_t read = random() % 2 == 0 ? size : size / 32;
      const auto sensitivity = static_cast<double>(1 + random() % 100);
      for (const int bits : {3, 4, 6, 8}) item.push_back({size * bits, read * bits, sensitivity * std::pow(4, -bits)});
      limits.bytes += size * 5;
      limits.decode_bytes += read * 9 / 2;
    }
    const bool two_limits = trial % 2 == 1;
    if (!two_limits) limits = {limits.bytes};
    const std::vector<int> picks = solve_knapsack(items, limits);
    KnapsackOption total;
    for (size_t i = 0; i < items.size(); ++i) {
      const KnapsackOption& option = items[i][picks[i]];
      total = {total.bytes + option.bytes, total.decode_bytes + option.decode_bytes, total.loss + option.loss};
    }
    EXPECT_LE(total.bytes, limits.bytes);
    EXPECT_LE(total.decode_bytes, limits.decode_bytes);
    const double excess = total.loss / least_loss(items, limits) - 1;
    if (two_limits) {
      excess_with_two_limits += excess * 2 / kTrials;
    } else {
      EXPECT_LT(excess, 0.002);
    }
  }
  EXPECT_LT(excess_with_two_limits, 0.03);
}

}  // namespace
}  // namespace bitsmith
