#include "quant/product_sum.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"

namespace bitsmith {

std::array<ProductSum::Part, 2> ProductSum::parts_of(int rank, int ranks) const {
  const auto start_of = [&](int place) {
    const double share = static_cast<double>(place) / ranks;
    return std::min(rows(),
                    round_up(std::lround(static_cast<double>(rows()) * (lower_only_ ? std::sqrt(share) : share)), 16));
  };
  const int64_t top = start_of(rank), count = start_of(rank + 1) - top;
  return {{{top, count, 0, lower_only_ ? top : cols()}, {top, count, lower_only_ ? top : 0, lower_only_ ? count : 0}}};
}

void ProductSum::add(ConstRows a, ConstRows b, Backend& backend) {
  unfinished_ = true;
  const std::array parts = parts_of(backend.team().rank(), backend.team().size());
  for (size_t i = 0; i < parts.size(); ++i) {
    const Part& part = parts[i];
    if (part.rows * part.cols == 0) continue;
    backend.gemm(a.slice_cols(part.top, part.rows), b.slice_cols(part.left, part.cols), view_of(part),
                 {.transpose_a = true,
                  .accumulate = true,
                  .lower_only = i == 1,
                  .rounding = Activations::kInt8,
                  .pending = &pending_[i]});
  }
}

void ProductSum::finish(Backend& backend) {
  if (!std::exchange(unfinished_, false)) return;
  Team& team = backend.team();
  for (size_t i = 0; i < std::size(pending_); ++i) {
    if (const auto pending = std::move(pending_[i])) pending->add_to(view_of(parts_of(team.rank(), team.size())[i]));
  }
  team.exchange(team.size(), [&](int64_t rank, Parcel& parcel) {
    for (const Part& part : parts_of(static_cast<int>(rank), team.size())) parcel.rows(view_of(part));
  });
}

ConstRows ProductSum::values() const {
  BITSMITH_CHECK(!unfinished_);
  return sum_;
}

Rows ProductSum::values() {
  BITSMITH_CHECK(!unfinished_);
  return sum_;
}

}  // namespace bitsmith
