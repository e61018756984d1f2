#include "calibrate/split_inputs.h"

#include <gtest/gtest.h>

namespace bitsmith::testing {
namespace {

TEST(SplitInputs, NoRowIsBothFittedAndScored) {
  constexpr int64_t kRows = 8 * SplitInputs::kHeldOutRows, kFitted = kRows * 3 / 4;
  ThreadPool pool(1);
  const auto backend = make_backend("reference", pool);
  RowBuffer x(kRows, 2);
  for (int64_t row = 0; row < kRows; ++row) x[row][row < kFitted ? 0 : 1] = row < kFitted ? 1 : static_cast<float>(row);
  SplitInputs inputs(2, kRows);
  // The second batch straddles the two parts.
  for (const auto& [first, count] : {std::pair(0, 6101), {6101, 100}, {6201, 1991}}) {
    inputs.add(x.view().slice_rows(first, count), std::vector<float>(count, 1), *backend);
  }
  EXPECT_EQ(inputs.fitted().sum()[0][0], kFitted);
  EXPECT_EQ(inputs.fitted().sum()[1][1], 0);
  ASSERT_EQ(inputs.held_out().cols, SplitInputs::kHeldOutRows);
  for (int64_t i = 0; i < SplitInputs::kHeldOutRows; ++i) ASSERT_EQ(inputs.held_out()[1][i], kFitted + 2 * i);
}

}  // namespace
}  // namespace bitsmith::testing
