#include "calibrate/split_inputs.h"

#include <gtest/gtest.h>

namespace bitsmith::testing {
namespace {

TEST(SplitInputs, NoRowIsBothFittedAndScored) {
  constexpr int64_t kRows = 4 * SplitInputs::kHeldOutRows;
  ThreadPool pool(1);
  const auto backend = make_backend("reference", pool);
  RowBuffer x(kRows, 2);
  for (int64_t row = 0; row < kRows; ++row)
    x[row][row < kRows / 2 ? 0 : 1] = row < kRows / 2 ? 1 : static_cast<float>(row);
  SplitInputs inputs(2, kRows);
  // The second batch straddles the two halves.
  for (const auto& [first, count] : {std::pair(0, 2001), {2001, 100}, {2101, 1995}}) {
    inputs.add(x.view().slice_rows(first, count), std::vector<float>(count, 1), *backend);
  }
  EXPECT_EQ(inputs.first_half().sum()[0][0], kRows / 2);
  EXPECT_EQ(inputs.first_half().sum()[1][1], 0);
  ASSERT_EQ(inputs.held_out().cols, SplitInputs::kHeldOutRows);
  for (int64_t i = 0; i < SplitInputs::kHeldOutRows; ++i) ASSERT_EQ(inputs.held_out()[1][i], kRows / 2 + 2 * i);
}

}  // namespace
}  // namespace bitsmith::testing
