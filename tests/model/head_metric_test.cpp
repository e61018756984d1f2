#include <gtest/gtest.h>

#include <cmath>
#include <complex>
#include <deque>
#include <numeric>
#include <random>

#include "blocks/attention.h"

namespace bitsmith::testing {
namespace {

constexpr int kHidden = 32, kHeads = 4, kKeyHeads = 2, kSize = 8, kTokens = 5;
using Head = std::vector<double>;

struct AttentionForm {
  bool fused = false, gated = false, biased = false;
};

// Compares each metric with the scores themselves, worked out in double.
class HeadMetric : public ::testing::TestWithParam<AttentionForm> {
 protected:
  HeadMetric() {
    for (const TensorInfo& tensor : layer_.tensors) {
      const RowBuffer& values = values_.emplace_back(random_rows(tensor.rows, tensor.cols));
      if (tensor.is_matrix()) {
        tensors_.replace(tensor.slot, {dense_view(values)});
      } else {
        tensors_.replace_values(tensor.slot, {values[0], values[1]});
      }
    }
  }

  static Attention::Options options() {
    Attention::Options options{.shape = {kHeads, kKeyHeads, kSize}, .rotary = {{0.7F, 0.2F, 0.01F}}};
    if (GetParam().fused) options.projections = Attention::Projections::kFused;
    if (GetParam().gated) options.qk_norm = NormOptions{};
    options.output_gate = GetParam().gated;
    options.qkv_bias = GetParam().biased;
    return options;
  }

  RowBuffer random_rows(int64_t rows, int64_t cols) {
    RowBuffer values(rows, cols);
    std::generate(values[0], values[rows], [&] { return std::normal_distribution<float>()(random_); });
    return values;
  }

  ConstRows tensor(const std::string& role) { return values_[layer_.tensor("a." + role).slot]; }

  std::pair<std::string, int> place_of(char kind, int head) const {
    if (GetParam().fused) return {"qkv_proj", (head + (kind == 'k' ? kHeads : 0)) * kSize};
    return {kind + std::string("_proj"), head * kSize * (kind == 'q' && GetParam().gated ? 2 : 1)};
  }

  Head with_gain(char kind, Head head) {
    for (int i = 0; i < kSize && GetParam().gated; ++i) head[i] *= tensor(kind + std::string("_norm.weight"))[0][i];
    return head;
  }

  Head head_of(char kind, int index, int token) {
    const auto [role, first] = place_of(kind, index);
    Head head(kSize);
    for (int i = 0; i < kSize; ++i) {
      const double bias = GetParam().biased ? tensor(role + ".bias")[0][first + i] : 0;
      head[i] = std::inner_product(x_[token], x_[token + 1], tensor(role)[first + i], bias);
    }
    const double size = std::sqrt(std::inner_product(head.begin(), head.end(), head.begin(), 0.0) / kSize);
    for (double& value : head) value /= GetParam().gated ? size : 1;
    return with_gain(kind, head);
  }

  static Head at_position(Head head, int64_t position) {
    const std::vector<float> frequencies = options().rotary.frequencies;
    const size_t pairs = frequencies.size();
    for (size_t i = 0; i < pairs; ++i) {
      const std::complex turned =
          std::complex(head[i], head[i + pairs]) * std::polar(1.0, static_cast<double>(position) * frequencies[i]);
      head[i] = turned.real();
      head[i + pairs] = turned.imag();
    }
    return head;
  }

  double squared_scores(char kind, int index, const Head& error) {
    constexpr int64_t kKeyPosition = 100;
    double sum = 0;
    for (int query = 0; query < kHeads; ++query) {
      const int key = query / (kHeads / kKeyHeads);
      for (int token = 0; token < kTokens && index == (kind == 'q' ? query : key); ++token) {
        const Head q = at_position(kind == 'q' ? with_gain('q', error) : head_of('q', query, token),
                                   kKeyPosition + distances_[token]);
        const Head k = at_position(kind == 'k' ? with_gain('k', error) : head_of('k', key, token), kKeyPosition);
        sum += std::pow(std::inner_product(q.begin(), q.end(), k.begin(), 0.0), 2);
      }
    }
    return sum;
  }

  std::mt19937 random_{1};
  Layer layer_{0, kHidden};
  Attention attention_{layer_, "a", options()};
  Tensors tensors_{layer_.tensors.size()};
  std::deque<RowBuffer> values_;
  RowBuffer x_ = random_rows(kTokens, kHidden);
  std::vector<int64_t> distances_{1, 1, 2, 9, 40};
};

INSTANTIATE_TEST_SUITE_P(Each, HeadMetric,
                         ::testing::Values(AttentionForm{}, AttentionForm{.fused = true}, AttentionForm{.gated = true},
                                           AttentionForm{.biased = true}));

TEST_P(HeadMetric, GivesTheSquaredChangeOfTheScores) {
  ThreadPool pool(1);
  const auto backend = make_backend("cpu", pool);
  Workspace scratch;
  int seen = 0;
  attention_.visit_head_metrics(
      tensors_, x_, distances_, {*backend, scratch, {}}, [&](Slot slot, int64_t first_row, ConstRows metric) {
        const char kind = seen < kHeads ? 'q' : 'k';
        const int index = seen++ % kHeads;
        const auto [role, first] = place_of(kind, index);
        EXPECT_EQ(layer_.tensors[slot].role, "a." + role);
        EXPECT_EQ(first_row, first);
        const RowBuffer error = random_rows(1, kSize);
        double cost = 0;
        for (int i = 0; i < kSize; ++i) cost += error[0][i] * std::inner_product(error[0], error[1], metric[i], 0.0);
        EXPECT_NEAR(cost / squared_scores(kind, index, {error[0], error[1]}), 1, 1e-3) << kind << index;
      });
  EXPECT_EQ(seen, kHeads + kKeyHeads);
}

}  // namespace
}  // namespace bitsmith::testing
