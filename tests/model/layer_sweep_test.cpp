#include "model/layer_sweep.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "support/files.h"
#include "synth/synth.h"

namespace bitsmith {
namespace {

class LayerSweepTest : public ::testing::Test {
 protected:
  LayerSweepTest() {
    synthesize_from_file(testing::test_data("configs/qwen3_5_moe.json"), folder_ / "model", {}, pool_);
    model_ = std::make_unique<Model>(folder_ / "model");
    std::mt19937 random(1);
    for (const int length : {5, 9, 0, 70, 1, 16, 33}) {
      std::ranges::generate(sequences_.emplace_back(length), [&] { return random() % 500; });
    }
  }

  // Each sequence by itself, through the plain forward pass.
  void expect_forward_rows(const LayerSweep& sweep) {
    Workspace scratch;
    RowBuffer buffer;
    for (int64_t s = 0; s < std::ssize(sequences_); ++s) {
      const Slice slice{nullptr, 0, std::ssize(sequences_[s])};
      if (slice.length == 0) continue;
      RowBuffer expected(slice.length, model_->config().hidden);
      forward(*model_, sequences_[s], expected, {*backend_, scratch, {&slice, 1}});
      const ConstRows found = sweep.hidden().read(sweep.first_row(s), slice.length, buffer);
      for (int64_t i = 0; i < found.rows * found.cols; ++i) ASSERT_NEAR(found.data[i], expected[0][i], 1e-4) << s;
    }
  }

  testing::TempFolder folder_;
  ThreadPool pool_{2};
  std::unique_ptr<Backend> backend_ = make_backend("cpu", pool_);
  std::unique_ptr<Model> model_;
  std::vector<Sequence> sequences_;
};

TEST_F(LayerSweepTest, ChunkedAndSpilledRowsEqualTheForwardPass) {
  const testing::TempFolder spill;
  for (const SweepOptions& options : {SweepOptions{}, SweepOptions{16, 0, spill.path()}}) {
    LayerSweep sweep(*backend_, model_->outer, sequences_, options);
    EXPECT_EQ(sweep.hidden().spilled(), options.max_memory == 0);
    for (const Weights& layer : model_->layers) sweep.run_layer(layer);
    expect_forward_rows(sweep);
    EXPECT_TRUE(fs::is_empty(spill.path()));
  }
}

TEST_F(LayerSweepTest, ACopyResumesByBranches) {
  LayerSweep sweep(*backend_, model_->outer, sequences_, {.chunk_rows = 32, .max_memory = 0});
  sweep.run_layer(model_->layers[0]);
  LayerSweep copy = sweep;
  sweep.run_layer(model_->layers[0]);
  for (const Weights& layer : std::span(model_->layers).subspan(1)) {
    for (const Branch& branch : layer.layer().branches) copy.run_branch(branch, layer);
  }
  expect_forward_rows(copy);
}

TEST_F(LayerSweepTest, ATrialShowsAnObserverEveryRowAndLeavesThemUnchanged) {
  struct RowCounter : Observer {
    bool on_output_projection(ConstRows x) override {
      rows += x.rows;
      return true;
    }
    int64_t rows = 0;
  } counter;
  LayerSweep sweep(*backend_, model_->outer, sequences_, {.chunk_rows = 16});
  for (const Weights& layer : model_->layers) {
    const auto observe = [&](int64_t, Rows residual, Pass pass) {
      pass.observer = &counter;
      layer.layer().branches.front().forward(layer, residual, pass);
    };
    sweep.relay_chunks(sweep.rows(), observe, [](Parcel&) {}, [](int64_t) {});
    sweep.run_layer(layer);
  }
  EXPECT_EQ(counter.rows, 134 * model_->config().layer_count());
  expect_forward_rows(sweep);
}

}  // namespace
}  // namespace bitsmith
