#include "quant/head_feedback.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "quant/matrices.h"

namespace bitsmith::testing {
namespace {

// Two heads, each followed by as many other rows.
class FeedbackInHeads : public ::testing::Test {
 protected:
  static constexpr int64_t kSize = 24, kRows = 4 * kSize, kCols = 256;

  std::vector<HeadFeedback> heads_of(ConstRows metric) {
    std::vector<HeadFeedback> heads;
    heads.emplace_back(0, metric, *backend_);
    heads.emplace_back(2 * kSize, metric, *backend_);
    return heads;
  }

  // Of keys that lie in four directions.
  RowBuffer keys_metric() {
    RowBuffer metric(kSize, kSize);
    backend_->gemm(keys_, keys_, metric, {.transpose_a = true});
    return metric;
  }

  RowBuffer rounded(std::span<const HeadFeedback> heads, int64_t band_rows = kRows) {
    AffineMatrix out(kRows, kCols, {4, 64}, DType::kBf16);
    for (int64_t first = 0; first < kRows; first += band_rows) {
      RowBuffer band(weights_.view().slice_rows(first, std::min(band_rows, kRows - first)));
      gptq_by_head(band, first, heads, feedback_, out, *backend_);
    }
    return decoded(out);
  }

  double score_error(ConstRows values, int64_t first_row) const {
    double sum = 0;
    for (int64_t key = 0; key < keys_.rows(); ++key) {
      for (int64_t col = 0; col < kCols; ++col) {
        double score = 0;
        for (int64_t i = 0; i < kSize; ++i) {
          score += keys_[key][i] * (values[first_row + i][col] - weights_[first_row + i][col]);
        }
        sum += score * score;
      }
    }
    return sum;
  }

  static bool same_rows(ConstRows a, ConstRows b, int64_t first, int64_t count) {
    return std::equal(a[first], a[first + count], b[first]);
  }

  ThreadPool pool_{2};
  std::unique_ptr<Backend> backend_ = make_backend("cpu", pool_);
  RowBuffer weights_ = gaussian(kRows, kCols, 1), keys_ = gaussian(4, kSize, 2);
  ErrorFeedback feedback_{HessianFactor(identity_matrix(kCols), 64, *backend_), *backend_};
  RowBuffer alone_ = rounded({});
};

TEST_F(FeedbackInHeads, LowersTheScoresErrorAtLeastAsPredictedAndLeavesOtherRows) {
  const std::vector<HeadFeedback> heads = heads_of(keys_metric());
  const RowBuffer coupled = rounded(heads);
  const double predicted = head_feedback_gain(heads, 2 * kSize);
  EXPECT_LT(predicted, 0.6);
  for (const int64_t first : {int64_t{0}, 2 * kSize}) {
    EXPECT_LT(score_error(coupled, first), predicted * score_error(alone_, first));
    EXPECT_TRUE(same_rows(coupled, alone_, first + kSize, kSize));
  }
  EXPECT_DOUBLE_EQ(head_feedback_gain(heads, kRows), (1 + predicted) / 2);
}

TEST_F(FeedbackInHeads, AHeadThatABandCutsIsRoundedRowByRow) {
  const std::vector<HeadFeedback> heads = heads_of(keys_metric());
  const RowBuffer cut = rounded(heads, 2 * kSize + 5);
  EXPECT_TRUE(same_rows(cut, rounded(heads), 0, kSize));
  EXPECT_TRUE(same_rows(cut, alone_, kSize, 3 * kSize));
}

TEST_F(FeedbackInHeads, AMetricThatSaysNothingChangesNothing) {
  for (const float value : {0.F, NAN, INFINITY}) {
    RowBuffer metric(kSize, kSize);
    fill_rows(metric, value);
    EXPECT_TRUE(same_rows(rounded(heads_of(metric)), alone_, 0, kRows)) << value;
  }
}

}  // namespace
}  // namespace bitsmith::testing
