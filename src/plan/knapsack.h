#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <vector>

namespace bitsmith {

struct KnapsackOption {
  int64_t bytes = 0, decode_bytes = 0;
  double loss = 0;

  void operator+=(const KnapsackOption& other) {
    bytes += other.bytes;
    decode_bytes += other.decode_bytes;
    loss += other.loss;
  }
};

// By rising bytes, and so by decode bytes that do not fall.
using KnapsackItem = std::vector<KnapsackOption>;

struct KnapsackLimits {
  int64_t bytes = 0;
  int64_t decode_bytes = std::numeric_limits<int64_t>::max();
};

// The index of one option for each item, with close to the least total loss within both limits. No item is left with
// a larger option that would fit and lose no more. The first options together must fit.
std::vector<int> solve_knapsack(std::span<const KnapsackItem> items, KnapsackLimits limits);

}  // namespace bitsmith
