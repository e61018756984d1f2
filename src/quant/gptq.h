#pragma once

#include <vector>

#include "quant/hessian_factor.h"
#include "quant/quantizer.h"

namespace bitsmith {

// A factor in the form that GPTQ takes. It costs as much as rounding some hundred rows, so matrices with one input
// share it.
class ErrorFeedback {
 public:
  struct Group {
    std::vector<float> importance, coupling, coupling_steps;  // see GroupProblem
    std::vector<int8_t> coupling_bytes;
    std::vector<int> slots;  // the place of each column inside the group
  };

  ErrorFeedback(const HessianFactor& factor, Backend& backend);

  int group() const { return static_cast<int>(order_.size() / groups_.size()); }
  std::span<const int> order() const { return order_; }
  std::span<const Group> groups() const { return groups_; }
  // Places are taken in bands, so that the errors of all later bands reach one in a single large product.
  static constexpr int64_t kBand = 256;
  // [places of the band, places from its start on]: how later errors move a place's best weights. It is set only past
  // the place's own group.
  ConstRows carry(int64_t band) const { return carries_[band]; }

 private:
  std::vector<int> order_;
  std::vector<Group> groups_;
  std::vector<RowBuffer> carries_;
};

// GPTQ: rounds each row so that its error e costs little under e H eᵀ: every rounding error is made up for by the
// inputs that are still to be rounded. A group's grid is chosen when its turn comes, as the best of many, each tried
// with feedback inside the group. The group size is the factor's. Rows are shared out over the back end's threads.
AffineMatrix gptq(ConstRows weights, int bits, DType scale_type, const ErrorFeedback& feedback, Backend& backend,
                  Isa isa = active_isa());
inline AffineMatrix gptq(ConstRows weights, int bits, DType scale_type, const HessianFactor& factor, Backend& backend,
                         Isa isa = active_isa()) {
  return gptq(weights, bits, scale_type, ErrorFeedback(factor, backend), backend, isa);
}

}  // namespace bitsmith
