#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"

namespace bitsmith {

// H = UᵀU with the inputs reordered, U upper triangular. Feedback rounds the last place first. The inputs of a group
// stay together, and the weightiest groups and inputs come last, where most others can still make up for their errors.
class HessianFactor {
 public:
  // Reads the lower triangle, whose diagonal must be positive and finite. If it is not positive definite in float32,
  // the diagonal is raised until it is.
  HessianFactor(ConstRows hessian, int group, Backend& backend);

  int64_t inputs() const { return upper_.rows(); }
  int group() const { return group_; }
  // The input at each place.
  std::span<const int> order() const { return order_; }
  ConstRows upper() const { return upper_; }
  // The inverse of U's diagonal block at the group that starts at place `first`.
  ConstRows block_inverse(int64_t first) const { return block_inverses_.view().slice_rows(first, group_); }

  // U⁻ᵀ · values. The rows of `values` are by input, and those of the result by place.
  RowBuffer whiten(ConstRows values, Backend& backend) const;
  // U⁻¹ · values, from places back to inputs. After whiten, that makes H⁻¹ · values.
  RowBuffer unwhiten(RowBuffer values, Backend& backend) const;

 private:
  bool factor(ConstRows hessian, float damping, Backend& backend);
  bool factor_block(int64_t first, Backend& backend);

  int group_;
  std::vector<int> order_;
  RowBuffer upper_, block_inverses_;
};

}  // namespace bitsmith
