#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "eval/score_kernels.h"
#include "eval/task_scores.h"
#include "eval/text_scores.h"
#include "support/errors.h"

namespace bitsmith {
namespace {

// One row, whose logits are the heads' only columns.
std::vector<std::vector<TokenScore>> score_logits(const std::vector<std::vector<float>>& logits, Token target) {
  ThreadPool pool(1);
  RowStore one(1, 1, 4);
  const float value = 1;
  one.write(0, {&value, 1, 1});
  std::vector<HeadInput> heads;
  for (const auto& row : logits) {
    heads.push_back(
        {"model " + std::to_string(heads.size()), dense_view({row.data(), std::ssize(row), 1}), &one, false});
  }
  return score_heads(*make_backend("reference", pool), heads, {&target, 1});
}

std::vector<double> plain_log_softmax(const std::vector<float>& logits) {
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit);
  std::vector<double> result(logits.begin(), logits.end());
  for (double& value : result) value -= std::log(sum);
  return result;
}

TEST(HeadScores, KlRunsFromTheTeacherToTheModel) {
  const auto scores = score_logits({{0, 0}, {std::log(0.9F), std::log(0.1F)}, {0, 0}}, 1);
  EXPECT_NEAR(scores[1][0].kl, 0.5108256, 1e-6);
  EXPECT_NEAR(scores[1][0].log_probability, std::log(0.1), 1e-6);
  EXPECT_EQ(scores[2][0].kl, 0);
}

TEST(HeadScores, TilesOfTheVocabularyAddUpToThePlainFormula) {
  std::mt19937 random(2);
  std::normal_distribution<float> normal;
  for (const int vocabulary : {3, 1024, 1025, 5003}) {
    for (const float offset : {-200.0F, 0.0F, 200.0F}) {
      std::vector<float> teacher(vocabulary);
      std::ranges::generate(teacher, [&] { return offset + 4 * normal(random); });
      std::vector<float> model = teacher;
      for (float& logit : model) logit += 1 + 0.1F * normal(random);
      const auto p = plain_log_softmax(teacher);
      const auto q = plain_log_softmax(model);
      double kl = 0;
      for (int i = 0; i < vocabulary; ++i) kl += std::exp(p[i]) * (p[i] - q[i]);

      const TokenScore found = score_logits({teacher, model}, vocabulary - 1)[1][0];
      EXPECT_NEAR(found.kl, kl, 1e-6);
      EXPECT_NEAR(found.log_probability, q.back(), 1e-6);
      EXPECT_EQ(found.likeliest, std::ranges::max_element(model) - model.begin());
    }
  }
}

TEST(HeadScores, LogitsThatAreNotFiniteNameTheirModel) {
  for (const float bad : {std::numeric_limits<float>::quiet_NaN(), std::numeric_limits<float>::infinity()}) {
    for (const int place : {0, 17, 34}) {
      std::vector<std::vector<float>> logits(2, std::vector<float>(35));
      logits[1][place] = bad;
      EXPECT_THAT(testing::error_of([&] { score_logits(logits, 0); }), ::testing::StartsWith("model 1 gives logits"));
    }
  }
}

class ScoreKernelsTest : public ::testing::TestWithParam<Isa> {};

TEST_P(ScoreKernelsTest, MatchPlainSums) {
  if (!isa_supported(GetParam())) GTEST_SKIP() << "this processor lacks " << isa_name(GetParam());
  const ScoreKernels& kernels = score_kernels(GetParam());
  std::mt19937 random(3);
  std::uniform_real_distribution<float> uniform(-120, -20);
  for (const int count : {1, 7, 16, 33, 1024}) {
    std::vector<float> a(count);
    std::vector<float> b(count);
    std::vector<float> exps(count);
    for (auto* values : {&a, &b}) std::ranges::generate(*values, [&] { return uniform(random); });
    const LogitSummary summary = kernels.summarize(a.data(), count, exps.data());
    ASSERT_EQ(summary.largest, std::ranges::max(a));
    double sum = 0;
    double difference = 0;
    for (int i = 0; i < count; ++i) {
      const double expected = std::exp(double{a[i] - summary.largest});
      EXPECT_NEAR(exps[i], expected, 3e-7 * expected + 1e-25);
      sum += expected;
      difference += expected * (a[i] - b[i]);
    }
    EXPECT_NEAR(summary.exp_sum, sum, 1e-6 * sum);
    EXPECT_NEAR(kernels.weighted_difference(exps.data(), a.data(), b.data(), count), difference, 1e-4 * sum);
  }
}

INSTANTIATE_TEST_SUITE_P(EachIsa, ScoreKernelsTest, ::testing::ValuesIn(kAllIsas));

TEST(Statistics, TTestMatchesThePrintedTables) {
  for (const auto& [degrees, critical] :
       {std::pair{1, 12.7062}, {2, 4.3027}, {5, 2.5706}, {10, 2.2281}, {1000, 1.9623}}) {
    EXPECT_NEAR(t_test_p_value({-critical, 1}, degrees + 1), 0.05, 1e-5);
  }
  EXPECT_EQ(t_test_p_value({0, 0}, 4), 1);
}

TEST(Statistics, McNemarIsTheBinomialTail) {
  EXPECT_NEAR(mcnemar_p_value(2, 8), 2 * (1 + 10 + 45) / 1024.0, 1e-12);
  EXPECT_EQ(mcnemar_p_value(0, 0), 1);
  EXPECT_NEAR(mcnemar_p_value(5000, 5000), 1, 1e-6);
}

TEST(TextScores, ErrorsAreOverWindows) {
  const std::vector<TokenScore> teacher(4);
  const std::vector<TokenScore> model{{1, -1, 0}, {3, -1, 0}, {5, -3, 0}, {7, -3, 9}};
  const TextScores scores = score_text(teacher, model, 2);
  EXPECT_DOUBLE_EQ(scores.kl.mean, 4);
  EXPECT_DOUBLE_EQ(scores.kl.standard_error, 2);
  EXPECT_DOUBLE_EQ(scores.kl_median, 4);
  EXPECT_DOUBLE_EQ(scores.kl_p99, 6.94);
  EXPECT_DOUBLE_EQ(scores.top1_agreement.mean, 0.75);
  EXPECT_DOUBLE_EQ(scores.perplexity.mean, std::exp(2));
  EXPECT_TRUE(std::isnan(score_text(teacher, model, 4).kl.standard_error));
}

TEST(TextScores, PairingFindsASmallSteadyGap) {
  const TextScores baseline{.window_kl = {1, 5, 9, 2}};
  EXPECT_TRUE(paired_difference(baseline, {.window_kl = {0.9, 4.89, 8.91, 1.9}}).significant());
  EXPECT_FALSE(paired_difference(baseline, {.window_kl = {0.5, 5.4, 8.7, 2.1}}).significant());
}

TEST(TaskScores, CountFlipsAndNormalizeByCharacters) {
  const std::vector<TaskItem> items{{"q", {"a", "éééé", "c"}, 0}, {"q", {"a", "b", "c"}, 1}, {"q", {"a", "b", "c"}, 2}};
  const std::vector<double> teacher{-1, -2, -9, -1, -2, -3, -1, -2, -3};
  const std::vector<double> model{-1, -6, -9, -2, -1, -3, -2, -1, -3};
  const TaskScores scores = score_task(items, teacher, model);
  EXPECT_DOUBLE_EQ(scores.plain.right.mean, 2.0 / 3);
  EXPECT_EQ(scores.plain.changed, 2);
  EXPECT_EQ(scores.plain.gained, 1);
  EXPECT_EQ(scores.plain.lost, 0);
  EXPECT_EQ(scores.normalized.gained, 2);
}

}  // namespace
}  // namespace bitsmith
