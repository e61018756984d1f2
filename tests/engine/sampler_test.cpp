#include "engine/sampler.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "support/errors.h"

namespace bitsmith {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

std::vector<float> normal_logits(size_t count, float spread, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, spread);
  std::vector<float> logits(count);
  for (float& logit : logits) logit = normal(random);
  return logits;
}

std::vector<Token> sorted_by_logit(const std::vector<float>& logits) {
  std::vector<Token> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](Token a, Token b) { return logits[a] > logits[b]; });
  return order;
}

double plain_exp_sum(const std::vector<float>& logits, double shift, double scale) {
  double sum = 0;
  for (const float logit : logits) sum += std::isnan(logit) ? 0 : std::exp((logit - shift) * scale);
  return sum;
}

// The definition, by a full sort.
std::vector<double> plain_distribution(const std::vector<float>& logits, const Sampling& sampling) {
  const std::vector<Token> order = sorted_by_logit(logits);
  const double top = logits[order[0]], total = plain_exp_sum(logits, top, 1);
  std::vector<double> chances(logits.size());
  double before = 0, sum = 0;
  for (int rank = 0; rank < std::ssize(order); ++rank) {
    const double relative = std::exp(logits[order[rank]] - top);
    if ((sampling.top_p < 1 && before >= sampling.top_p) || (sampling.top_k > 0 && rank >= sampling.top_k)) break;
    if (relative < sampling.min_p && rank >= sampling.min_tokens_to_keep) break;
    before += relative / total;
    sum += chances[order[rank]] = std::pow(relative, 1 / sampling.temperature);
  }
  for (double& chance : chances) chance /= sum;
  return chances;
}

class LogitKernelTest : public ::testing::TestWithParam<Isa> {};

TEST_P(LogitKernelTest, MatchesPlainLoops) {
  if (!isa_supported(GetParam())) GTEST_SKIP() << "this processor lacks " << isa_name(GetParam());
  const LogitKernels& kernels = logit_kernels(GetParam());
  for (const int count : {4, 17, 64, 255, 256, 257, 1024, 3001}) {
    std::vector<float> logits = normal_logits(count, 5, count);
    logits[count / 4] = -INFINITY;
    logits[count / 2] = logits[count - 1] = 30;
    logits[0] = NAN;
    EXPECT_EQ(kernels.argmax(logits.data(), count), count / 2);
    const double sum = plain_exp_sum(logits, 30, 0.3);
    EXPECT_NEAR(kernels.exp_sum(logits.data(), count, 30, 0.3F), sum, 1e-5 * sum);

    std::vector<Token> found(count), expected;
    found.resize(kernels.collect(logits.data(), count, 11, found.data()));
    for (Token i = 0; i < count; ++i) {
      if (logits[i] >= 11) expected.push_back(i);
    }
    EXPECT_EQ(found, expected);
  }
}

INSTANTIATE_TEST_SUITE_P(EachIsa, LogitKernelTest, ::testing::ValuesIn(kAllIsas));

// Evenly spaced draws give each token its share to within one draw.
TEST(Sampler, DrawsFromTheDistributionThatAFullSortDefines) {
  constexpr int kDraws = 400;
  const std::vector<Sampling> cases = {{.temperature = 0.5},
                                       {.temperature = 2, .top_k = 7},
                                       {.temperature = 3, .top_p = 0.7},
                                       {.temperature = 2, .min_p = 0.05},
                                       {.temperature = 9, .min_p = 0.99, .min_tokens_to_keep = 4},
                                       {.temperature = 5, .top_p = 0.9, .top_k = 20, .min_p = 0.01},
                                       {.temperature = 1, .top_k = 5000}};
  Sampler sampler;
  unsigned seed = 0;
  for (const Sampling& sampling : cases) {
    const std::vector<float> logits = normal_logits(1100, 3, ++seed);
    const std::vector<double> expected = plain_distribution(logits, sampling);
    std::vector<int> counts(logits.size());
    for (int i = 0; i < kDraws; ++i) ++counts[sampler.sample(logits, sampling, (i + 0.5) / kDraws)];
    for (size_t token = 0; token < logits.size(); ++token) {
      ASSERT_NEAR(counts[token], kDraws * expected[token], expected[token] == 0 ? 0 : 1.01) << seed << " " << token;
    }
  }
}

TEST(Sampler, NeverDrawsAnImpossibleToken) {
  const std::vector<float> logits = {-INFINITY, 0, NAN, 0, -INFINITY};
  for (const int top_k : {0, 5}) {
    EXPECT_EQ(Sampler().sample(logits, {.temperature = 1, .top_k = top_k}, 0), 1);
    EXPECT_EQ(Sampler().sample(logits, {.temperature = 1, .top_k = top_k}, 1 - 0x1p-53), 3);
  }
  EXPECT_THAT(testing::error_of([] { Sampler().sample(std::vector<float>(300, NAN), {}, 0); }), HasSubstr("NaN"));
}

TEST(Sampler, ReportsTheLikeliestAndTheNormalizer) {
  const std::vector<float> logits = normal_logits(5000, 40, 3);
  const std::vector<Token> order = sorted_by_logit(logits);
  Sampler sampler;
  EXPECT_TRUE(std::ranges::equal(sampler.likeliest(logits, 20), std::span(order).first(20)));
  EXPECT_NEAR(sampler.log_normalizer(logits), std::log(plain_exp_sum(logits, 0, 1)), 1e-4);
}

TEST(Penalties, LookAtTheirOwnWindows) {
  const auto penalized = [](const Sampling& sampling) {
    std::vector<float> logits = {4, 4, -4, 4, 4};
    penalize(sampling, std::vector<Token>{0, 1, 2, 3, 3}, 2, logits);
    return logits;
  };
  EXPECT_THAT(penalized({.repetition_penalty = 2, .repetition_context = 4}), ElementsAre(4, 2, -8, 2, 4));
  EXPECT_THAT(penalized({.presence_penalty = 1}), ElementsAre(4, 4, -5, 3, 4));
  EXPECT_THAT(penalized({.frequency_penalty = 1}), ElementsAre(4, 4, -5, 2, 4));
  EXPECT_THAT(penalized({.logit_bias = {{4, -3}}}), ElementsAre(4, 4, -4, 4, 1));
}

}  // namespace
}  // namespace bitsmith
