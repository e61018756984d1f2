#include "model/forward.h"

#include <gtest/gtest.h>

#include <cmath>

#include "support/families.h"
#include "synth/synth.h"

namespace bitsmith::testing {
namespace {

class Forward : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    synthesize_from_file(test_data("configs/" + GetParam() + ".json"), folder_ / "model", {.format = SynthFormat::kMlx},
                         pool_);
    model_ = std::make_unique<Model>(folder_ / "model");
  }

  // The logits of the batch's last row. Each token is a function of its position.
  std::vector<float> last_logits(Backend& backend, std::initializer_list<Slice> batch, Mode mode) {
    std::vector<Token> tokens;
    for (const Slice& slice : batch) {
      for (int64_t t = 0; t < slice.length; ++t) tokens.push_back(static_cast<Token>((slice.position + t) * 37 % 251));
    }
    RowBuffer hidden(std::ssize(tokens), model_->config().residual_width());
    std::vector<float> logits(model_->config().vocab);
    const Pass pass{backend, scratch_, {batch.begin(), batch.size()}, mode};
    forward(*model_, tokens, hidden, pass);
    head(model_->outer, hidden.view().slice_rows(hidden.rows() - 1, 1), {logits.data(), 1, std::ssize(logits)}, pass);
    return logits;
  }

  TempFolder folder_;
  ThreadPool pool_{2};
  std::unique_ptr<Backend> cpu_ = make_backend("cpu", pool_);
  std::unique_ptr<Model> model_;
  Workspace scratch_;
};

TEST_P(Forward, TunedDecodingMatchesAReferencePrompt) {
  const std::vector<float> expected = last_logits(*make_backend("reference", pool_), {{nullptr, 0, 6}}, {});
  SequenceState state;
  last_logits(*cpu_, {{&state, 0, 5}}, {});
  const std::vector<float> actual = last_logits(*cpu_, {{&state, 5, 1}}, {Activations::kFloat, Phase::kDecode});
  double error = 0, size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  EXPECT_LT(std::sqrt(error / size), 1e-4);
}

TEST_P(Forward, ChunksNeighboursAndSnapshotsChangeNoBit) {
  const Mode prompt{Activations::kInt8, Phase::kPrompt}, decode{Activations::kInt8, Phase::kDecode};
  SequenceState whole, chunked, neighbour;
  const std::vector<float> expected = last_logits(*cpu_, {{&whole, 0, 13}}, prompt);
  last_logits(*cpu_, {{&chunked, 0, 4}}, prompt);
  SequenceState snapshot = chunked;
  EXPECT_EQ(last_logits(*cpu_, {{&neighbour, 0, 7}, {&chunked, 4, 9}}, prompt), expected);
  EXPECT_EQ(last_logits(*cpu_, {{&snapshot, 4, 9}}, prompt), expected);
  EXPECT_EQ(last_logits(*cpu_, {{&neighbour, 7, 1}, {&chunked, 13, 1}}, decode),
            last_logits(*cpu_, {{&whole, 13, 1}}, decode));
}

INSTANTIATE_TEST_SUITE_P(EachFamily, Forward, ::testing::ValuesIn(all_families()));

}  // namespace
}  // namespace bitsmith::testing
