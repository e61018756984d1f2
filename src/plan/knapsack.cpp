#include "plan/knapsack.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/function_ref.h"

namespace bitsmith {

namespace {

using Picks = std::vector<int>;
using Items = std::span<const KnapsackItem>;

// The dynamic programme keeps one partial plan for each of this many ranges of bytes.
constexpr int64_t kByteRanges = 4096;

KnapsackOption total_of(Items items, const Picks& picks) {
  KnapsackOption total;
  for (size_t i = 0; i < items.size(); ++i) total += items[i][picks[i]];
  return total;
}

// What a byte of each kind is worth in loss.
struct Prices {
  double bytes = 0, decode_bytes = 0;

  double cost(const KnapsackOption& option) const {
    return option.loss + bytes * static_cast<double>(option.bytes) +
           decode_bytes * static_cast<double>(option.decode_bytes);
  }
};

Picks cheapest_at(Items items, Prices prices) {
  Picks picks;
  for (const KnapsackItem& item : items) {
    const auto best =
        std::ranges::min_element(item, {}, [&](const KnapsackOption& option) { return prices.cost(option); });
    picks.push_back(static_cast<int>(best - item.begin()));
  }
  return picks;
}

// The lowest price that is enough, by bisecting its exponent.
double lowest_price(FunctionRef<bool(double)> is_enough) {
  if (is_enough(0)) return 0;
  double low = -100;
  double high = 20;
  for (int step = 0; step < 18; ++step) {
    const double middle = (low + high) / 2;
    (is_enough(std::exp2(middle)) ? high : low) = middle;
  }
  return std::exp2(high);
}

Prices prices_for_bytes(Items items, int64_t limit, double decode_price) {
  return {lowest_price(
              [&](double price) { return total_of(items, cheapest_at(items, {price, decode_price})).bytes <= limit; }),
          decode_price};
}

// Prices alone leave a gap as wide as the largest step, and an embedding can be a fifth of a model. This closes it.
// Bytes stay exact; the prices only choose among partial plans of nearly equal size.
Picks search_by_bytes(Items items, int64_t limit, Prices prices) {
  struct Partial {
    KnapsackOption total;  // bytes are those above the first options, so any within the slack can be completed
    int parent = -1, pick = -1;
  };
  const int64_t slack = limit - total_of(items, Picks(items.size())).bytes;
  const int64_t range_bytes = slack / kByteRanges + 1;
  std::vector<Partial> current{{.pick = 0}};
  std::vector<std::vector<std::pair<int, int>>> trail;
  for (const KnapsackItem& item : items) {
    std::vector<Partial> next(kByteRanges);
    for (int parent = 0; parent < std::ssize(current); ++parent) {
      const Partial& from = current[parent];
      for (int pick = 0; pick < std::ssize(item); ++pick) {
        const KnapsackOption& option = item[pick];
        const int64_t spent = from.total.bytes + option.bytes - item.front().bytes;
        if (spent > slack) break;
        const KnapsackOption total{spent, from.total.decode_bytes + option.decode_bytes, from.total.loss + option.loss};
        Partial& kept = next[spent / range_bytes];
        if (kept.pick < 0 || prices.cost(total) < prices.cost(kept.total)) kept = {total, parent, pick};
      }
    }
    std::erase_if(next, [](const Partial& partial) { return partial.pick < 0; });
    current = std::move(next);
    trail.emplace_back();
    for (const Partial& partial : current) trail.back().emplace_back(partial.parent, partial.pick);
  }
  const Prices bytes_are_free{0, prices.decode_bytes};
  auto place = std::ranges::min_element(current, {},
                                        [&](const Partial& partial) { return bytes_are_free.cost(partial.total); }) -
               current.begin();
  Picks picks(items.size());
  for (size_t i = items.size(); i-- > 0;) {
    picks[i] = trail[i][place].second;
    place = trail[i][place].first;
  }
  return picks;
}

// Takes the step that saves the most loss for its cost, while any fits.
Picks spend_the_rest(Items items, KnapsackLimits limits, Prices prices, Picks picks) {
  while (true) {
    const KnapsackOption total = total_of(items, picks);
    double best_rate = -1;
    std::pair<size_t, int> best;
    for (size_t i = 0; i < items.size(); ++i) {
      const KnapsackOption& now = items[i][picks[i]];
      for (int pick = picks[i] + 1; pick < std::ssize(items[i]); ++pick) {
        const KnapsackOption& then = items[i][pick];
        const KnapsackOption step{then.bytes - now.bytes, then.decode_bytes - now.decode_bytes};
        if (total.bytes + step.bytes > limits.bytes || total.decode_bytes + step.decode_bytes > limits.decode_bytes)
          break;
        const double rate = (now.loss - then.loss) / std::max(prices.cost(step), 1e-300);
        if (then.loss <= now.loss && rate > best_rate) {
          best_rate = rate;
          best = {i, pick};
        }
      }
    }
    if (best_rate < 0) return picks;
    picks[best.first] = best.second;
  }
}

}  // namespace

std::vector<int> solve_knapsack(Items items, KnapsackLimits limits) {
  const auto fits = [&](const Picks& picks) {
    const KnapsackOption total = total_of(items, picks);
    return total.bytes <= limits.bytes && total.decode_bytes <= limits.decode_bytes;
  };
  Picks best(items.size());
  BITSMITH_CHECK(fits(best));
  const auto try_picks = [&](const Picks& picks, Prices prices) {
    if (!fits(picks)) return false;
    const Picks filled = spend_the_rest(items, limits, prices, picks);
    if (total_of(items, filled).loss <= total_of(items, best).loss) best = filled;
    return true;
  };
  lowest_price([&](double decode_price) {
    const Prices prices = prices_for_bytes(items, limits.bytes, decode_price);
    try_picks(cheapest_at(items, prices), prices);
    return try_picks(search_by_bytes(items, limits.bytes, prices), prices);
  });
  return best;
}

}  // namespace bitsmith
