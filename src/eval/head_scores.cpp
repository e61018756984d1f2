#include "eval/head_scores.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "base/progress.h"
#include "eval/score_kernels.h"

namespace bitsmith {

namespace {

constexpr int64_t kTileRows = 512;
// A CPU's tile stays in its cache, and a device's is worth a call.
constexpr int64_t kTileColumns = 1024, kDeviceTileColumns = 8192;
constexpr int64_t kRowsPerTask = 16;
// Releasing pages is a system call, so it waits for this much of the vocabulary.
constexpr int64_t kColumnsPerRelease = 16 * kTileColumns;

// One row's softmax over the part of the vocabulary seen so far.
struct RunningSoftmax {
  double largest = -std::numeric_limits<double>::infinity();
  double exp_sum = 0;     // Σ exp(logit − largest)
  double difference = 0;  // Σ exp(teacher's logit − teacher's largest) · (teacher's logit − logit)
  double target_logit = 0;
  Token likeliest = 0;

  double log_sum() const { return largest + std::log(exp_sum); }
};

// What brings the sums so far, and a tile's, to the new largest logit.
struct Rescale {
  double earlier = 0, tile = 0;
};

Rescale add_tile(RunningSoftmax& row, std::span<const float> logits, int64_t first_column, Token target,
                 LogitSummary summary) {
  Rescale rescale{1, 1};
  if (summary.largest > row.largest) {
    rescale.earlier = std::exp(row.largest - summary.largest);
    row.largest = summary.largest;
    row.likeliest = static_cast<Token>(first_column + (std::ranges::find(logits, summary.largest) - logits.begin()));
  } else {
    rescale.tile = std::exp(summary.largest - row.largest);
  }
  row.exp_sum = row.exp_sum * rescale.earlier + summary.exp_sum * rescale.tile;
  if (target >= first_column && target < first_column + std::ssize(logits))
    row.target_logit = logits[target - first_column];
  return rescale;
}

// Scores one block of rows at a time.
class BlockScorer {
 public:
  BlockScorer(Backend& backend, std::span<const HeadInput> models)
      : backend_(backend),
        models_(models),
        kernels_(score_kernels(active_isa())),
        tile_columns_(backend.device() != nullptr ? kDeviceTileColumns : kTileColumns),
        tiles_(models.size()),
        spilled_(models.size()) {
    for (size_t m = 0; m < models.size(); ++m) {
      const MatrixView& head = models[m].head;
      for (int64_t first = 0; first < head.rows; first += tile_columns_)
        tiles_[m].push_back(head.slice_rows(first, std::min(tile_columns_, head.rows - first)));
      for (const MatrixView& tile : tiles_[m]) held_.push_back(backend.hold({&tile, 1}));
    }
  }

  int64_t tile_columns() const { return tile_columns_; }

  void start(int64_t first_row, std::span<const Token> targets) {
    targets_ = targets;
    inputs_.clear();
    for (size_t m = 0; m < models_.size(); ++m) {
      inputs_.push_back(models_[m].rows->read(first_row, std::ssize(targets), spilled_[m]));
    }
    softmax_.assign(models_.size(), std::vector<RunningSoftmax>(targets.size()));
    rescale_.resize(targets.size());
  }

  void add_columns(int64_t first, int64_t count) {
    const Rows teacher = make_logits(0, first, count, teacher_logits_);
    const Rows exps = teacher_exps_.resize(teacher.rows, count);
    for_each_row([&](int64_t r) {
      rescale_[r] =
          add_tile(softmax_[0][r], teacher.row(r), first, targets_[r], kernels_.summarize(teacher[r], count, exps[r]));
    });
    for (size_t m = 1; m < models_.size(); ++m) {
      const Rows logits = make_logits(m, first, count, logits_);
      for_each_row([&](int64_t r) {
        float unused_exps[kDeviceTileColumns];
        RunningSoftmax& row = softmax_[m][r];
        add_tile(row, logits.row(r), first, targets_[r], kernels_.summarize(logits[r], count, unused_exps));
        row.difference = row.difference * rescale_[r].earlier +
                         kernels_.weighted_difference(exps[r], teacher[r], logits[r], count) * rescale_[r].tile;
      });
    }
  }

  void finish(int64_t first_row, std::vector<std::vector<TokenScore>>& scores) const {
    for (size_t m = 0; m < models_.size(); ++m) {
      for (size_t r = 0; r < targets_.size(); ++r) {
        const RunningSoftmax& teacher = softmax_[0][r];
        const RunningSoftmax& row = softmax_[m][r];
        const double kl = row.difference / teacher.exp_sum - teacher.log_sum() + row.log_sum();
        if (!std::isfinite(kl)) {
          fail(ErrorKind::kInput,
               "{} gives logits that are NaN or infinite; its weights are damaged, so make or fetch it again",
               models_[m].name);
        }
        scores[m][first_row + r] = {std::max(kl, 0.0), row.target_logit - row.log_sum(), row.likeliest};
      }
    }
  }

 private:
  Rows make_logits(size_t model, int64_t first, int64_t count, RowBuffer& buffer) {
    const Rows logits = buffer.resize(inputs_[model].rows, count);
    backend_.matmul(tiles_[model][first / tile_columns_], inputs_[model], logits,
                    {.activations = models_[model].activations, .bulk = true});
    if (models_[model].cap != 0) backend_.soft_cap(logits, models_[model].cap);
    return logits;
  }

  void for_each_row(FunctionRef<void(int64_t)> visit) {
    const int64_t rows = std::ssize(targets_);
    backend_.pool().parallel_for(ceil_div(rows, kRowsPerTask), [&](int64_t task, int) {
      for (int64_t r = task * kRowsPerTask; r < std::min(rows, (task + 1) * kRowsPerTask); ++r) visit(r);
    });
  }

  Backend& backend_;
  std::span<const HeadInput> models_;
  const ScoreKernels& kernels_;
  int64_t tile_columns_;
  std::vector<std::vector<MatrixView>> tiles_;  // of each head
  std::vector<DeviceHold> held_;
  std::span<const Token> targets_;
  std::vector<RowBuffer> spilled_;
  std::vector<ConstRows> inputs_;
  std::vector<std::vector<RunningSoftmax>> softmax_;  // [model][row]
  std::vector<Rescale> rescale_;                      // the teacher's, for this tile
  RowBuffer teacher_logits_, teacher_exps_, logits_;
};

}  // namespace

std::vector<std::vector<TokenScore>> score_heads(Backend& backend, std::span<const HeadInput> models,
                                                 std::span<const Token> targets) {
  const int64_t vocabulary = models.front().head.rows;
  const int64_t rows = std::ssize(targets);
  for (const HeadInput& model : models) BITSMITH_CHECK(model.head.rows == vocabulary && model.rows->rows() == rows);

  std::vector<std::vector<TokenScore>> scores(models.size(), std::vector<TokenScore>(rows));
  BlockScorer scorer(backend, models);
  Team& team = backend.team();
  // Ranks share out the blocks, which are cut so that each has as many.
  const int64_t block_rows =
      std::max<int64_t>(ceil_div(rows, round_up(std::max<int64_t>(ceil_div(rows, kTileRows), 1), team.size())), 1);
  const auto rows_in = [&](int64_t block) { return std::min(block_rows, rows - block * block_rows); };
  Progress progress("Comparing logits", rows * vocabulary / team.size());
  const auto score_block = [&](int64_t block) {
    const int64_t first_row = block * block_rows, row_count = rows_in(block);
    scorer.start(first_row, targets.subspan(first_row, row_count));
    for (int64_t column = 0; column < vocabulary; column += scorer.tile_columns()) {
      const int64_t end = std::min(column + scorer.tile_columns(), vocabulary);
      scorer.add_columns(column, end - column);
      progress.advance(row_count * (end - column));
      if (end % kColumnsPerRelease != 0 && end != vocabulary) continue;
      for (const HeadInput& model : models) {
        if (model.mapped) release_mapped(model.head.slice_rows(0, end));
      }
    }
    scorer.finish(first_row, scores);
  };
  team.share(ceil_div(rows, block_rows), score_block, [&](int64_t block, Parcel& parcel) {
    for (std::vector<TokenScore>& model : scores)
      parcel.bytes(&model[block * block_rows], rows_in(block) * sizeof(TokenScore));
  });
  return scores;
}

int64_t head_scoring_bytes(int64_t models, int64_t rows, int64_t hidden) {
  constexpr int64_t kFloat = sizeof(float), kSoftmax = sizeof(RunningSoftmax), kScore = sizeof(TokenScore);
  const int64_t each = std::min(kTileRows, rows) * (kFloat * hidden + kSoftmax) + rows * kScore;
  return models * each + 3 * kTileRows * kTileColumns * kFloat;
}

}  // namespace bitsmith
