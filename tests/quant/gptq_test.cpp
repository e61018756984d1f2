#include "quant/gptq.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "quant/hessian.h"
#include "quant/matrices.h"
#include "quant/output_drift.h"

namespace bitsmith::testing {
namespace {

constexpr int64_t kInputs = 128;
constexpr double kShrinkage = 0.3;

class Gptq : public ::testing::Test {
 protected:
  RowBuffer product(ConstRows x, ConstRows weights) {
    RowBuffer y(x.rows, weights.rows);
    backend_->gemm(x, weights, y, {.transpose_b = true});
    return y;
  }

  // Inputs with a steep spectrum. Every seed draws from the same distribution.
  RowBuffer inputs(int64_t tokens, unsigned seed) {
    RowBuffer mixing = gaussian(kInputs, kInputs, 99);
    std::vector<float> spectrum(kInputs);
    for (int j = 0; j < kInputs; ++j) spectrum[j] = 1e4F / static_cast<float>(j + 4);
    scale_columns(mixing, spectrum);
    return product(gaussian(tokens, kInputs, seed), mixing);
  }

  Hessian hessian_of(ConstRows x) {
    Hessian hessian(x.cols);
    hessian.add(x, std::vector<float>(x.rows, 1), *backend_);
    hessian.finish(*backend_);
    return hessian;
  }

  double output_error(ConstRows x, ConstRows exact, ConstRows rounded) {
    RowBuffer difference(exact);
    for (int64_t i = 0; i < exact.rows * exact.cols; ++i) difference[0][i] -= rounded.data[i];
    const RowBuffer errors = product(x, difference);
    return std::inner_product(errors[0], errors[errors.rows()], errors[0], 0.0);
  }

  // The held-out output error of feedback, over that of the plain search.
  double gain(const RowBuffer& estimate, AffineSpec spec, Isa isa = active_isa()) {
    const HessianFactor factor(estimate, spec.group, *backend_);
    const AffineMatrix fed = gptq(weights_, spec.bits, DType::kBf16, factor, *backend_, isa);
    const AffineMatrix plain = quantize_matrix(weights_, spec, DType::kBf16, Method::kSearch).matrix;
    return output_error(held_out_, weights_, decoded(fed)) / output_error(held_out_, weights_, decoded(plain));
  }

  ThreadPool pool_{1};
  std::unique_ptr<Backend> backend_ = make_backend("cpu", pool_);
  RowBuffer weights_ = gaussian(37, kInputs, 1);
  RowBuffer held_out_ = inputs(256, 2);
};

TEST_F(Gptq, TheFactorMultipliesBackAndSolves) {
  const RowBuffer hessian = hessian_of(inputs(512, 3)).estimate(kShrinkage, nullptr, backend_->pool());
  const auto at = [&](int64_t i, int64_t j) { return hessian[std::max(i, j)][std::min(i, j)]; };
  const HessianFactor factor(hessian, 32, *backend_);

  const RowBuffer wanted = gaussian(kInputs, 1, 4);
  const RowBuffer solved = factor.unwhiten(factor.whiten(wanted, *backend_), *backend_);
  RowBuffer square(kInputs, kInputs);
  backend_->gemm(factor.upper(), factor.upper(), square, {.transpose_a = true});
  for (int i = 0; i < kInputs; ++i) {
    EXPECT_EQ(factor.order()[i] / 32, factor.order()[i - i % 32] / 32);
    double reached = 0;
    for (int j = 0; j < kInputs; ++j) {
      ASSERT_NEAR(square[i][j], at(factor.order()[i], factor.order()[j]), 1e-4 * at(i, i));
      reached += at(i, j) * solved[j][0];
    }
    EXPECT_NEAR(reached, wanted[i][0], 1e-4);
  }
}

TEST_F(Gptq, ASingularHessianIsDampedUntilItFactors) {
  RowBuffer ones(kInputs, kInputs);
  fill_rows(ones, 1);
  const HessianFactor factor(ones, 64, *backend_);

  for (int64_t place = 0; place < kInputs; ++place) EXPECT_GT(factor.upper()[place][place], 0);
}

TEST_F(Gptq, LowersHeldOutErrorAtEveryWidthAndGroup) {
  const RowBuffer estimate = hessian_of(inputs(2048, 3)).estimate(kShrinkage, nullptr, backend_->pool());
  for (const int bits : kAffineBits) {
    for (const int group : kAffineGroups) EXPECT_LT(gain(estimate, {bits, group}), 0.45) << bits << '/' << group;
  }
}

// Textbook error feedback in double, on the grid of each group's original range.
RowBuffer plain_feedback(ConstRows weights, const HessianFactor& factor, int bits) {
  const ConstRows upper = factor.upper();
  const double top = (1 << bits) - 1;
  RowBuffer rounded(weights.rows, weights.cols);
  for (int64_t row = 0; row < weights.rows; ++row) {
    std::vector<double> errors(weights.cols);
    for (int64_t place = weights.cols - 1; place >= 0; --place) {
      const int input = factor.order()[place];
      const auto [low, high] =
          std::ranges::minmax(weights.row(row).subspan(input - input % factor.group(), factor.group()));
      double target = weights[row][input];
      for (int64_t k = place + 1; k < weights.cols; ++k) target += errors[k] * upper[place][k] / upper[place][place];
      const double step = (high - low) / top;
      rounded[row][input] = static_cast<float>(low + step * std::clamp(std::round((target - low) / step), 0.0, top));
      errors[place] = weights[row][input] - rounded[row][input];
    }
  }
  return rounded;
}

TEST_F(Gptq, EveryInstructionSetBeatsTextbookFeedback) {
  const HessianFactor factor(hessian_of(inputs(2048, 3)).estimate(kShrinkage, nullptr, backend_->pool()), 64,
                             *backend_);
  const double textbook = output_error(held_out_, weights_, plain_feedback(weights_, factor, 4));
  for (const Isa isa : kAllIsas) {
    if (!isa_supported(isa)) continue;
    const AffineMatrix fed = gptq(weights_, 4, DType::kBf16, factor, *backend_, isa);
    EXPECT_LT(output_error(held_out_, weights_, decoded(fed)), 0.85 * textbook) << isa_name(isa);
  }
}

TEST_F(Gptq, FewTokensDoLittleHarmAndAPriorHelps) {
  const Hessian thin = hessian_of(inputs(3, 3)), prior = hessian_of(inputs(2048, 4));
  EXPECT_LT(gain(thin.estimate(kShrinkage, nullptr, backend_->pool()), {4, 64}), 1.1);
  EXPECT_LT(gain(thin.estimate(kShrinkage, &prior, backend_->pool()), {4, 64}), 0.45);
  EXPECT_FALSE(Hessian(kInputs).informative());
}

TEST_F(Gptq, AnInputThatNeverFiredKeepsItsWeights) {
  RowBuffer x = inputs(512, 3);
  for (int64_t row = 0; row < x.rows(); ++row) x[row][5] = 0;
  const HessianFactor factor(hessian_of(x).estimate(kShrinkage, nullptr, backend_->pool()), 64, *backend_);
  const RowBuffer rounded = decoded(gptq(weights_, 6, DType::kBf16, factor, *backend_));
  for (int64_t row = 0; row < weights_.rows(); ++row) EXPECT_NEAR(rounded[row][5], weights_[row][5], 0.004);
}

TEST_F(Gptq, ThreadsDoNotChangeTheBytes) {
  const RowBuffer x = inputs(300, 3), weights = gaussian(300, kInputs, 5);
  const auto run = [&](int threads) {
    ThreadPool pool(threads);
    const auto backend = make_backend("cpu", pool);
    Hessian hessian(kInputs);
    hessian.add(x, std::vector<float>(x.rows(), 1), *backend);
    hessian.finish(*backend);
    return gptq(weights, 3, DType::kF16,
                HessianFactor(hessian.estimate(kShrinkage, nullptr, backend->pool()), 32, *backend), *backend);
  };
  EXPECT_TRUE(same_bytes(run(1), run(3)));
}

TEST_F(Gptq, DriftFollowsASignalAndIgnoresNoiseAndOutliers) {
  RowBuffer x = inputs(2048, 3);
  std::ranges::copy(x.view().row(5), x[1029]);
  const RowBuffer zero(weights_.rows(), kInputs);
  const HessianFactor factor(hessian_of(x).estimate(kShrinkage, nullptr, backend_->pool()), 64, *backend_);
  const auto change_for = [&](RowBuffer errors) {
    OutputDrift drift(kInputs, errors.cols());
    drift.add(x, errors, 1024, *backend_);
    RowBuffer change(errors.cols(), kInputs);
    drift.correct(change, factor, *backend_);
    return change;
  };
  EXPECT_LT(output_error(held_out_, weights_, change_for(product(x, weights_))),
            0.02 * output_error(held_out_, weights_, zero));
  // Plain least squares would fit one sixteenth of the noise.
  const double noise = 2048 * 0.02 * 0.02 * static_cast<double>(zero.rows());
  EXPECT_LT(output_error(x, zero, change_for(gaussian(2048, zero.rows(), 6))), noise / 1000);

  // The same token in both halves, so that they agree on it, with an error that dwarfs the rest.
  RowBuffer with_sinks = product(x, weights_);
  for (const int64_t row : {5, 1029}) backend_->scale(with_sinks.view().slice_rows(row, 1), 5000);
  EXPECT_LT(output_error(held_out_, weights_, change_for(std::move(with_sinks))),
            0.02 * output_error(held_out_, weights_, zero));
}

}  // namespace
}  // namespace bitsmith::testing
