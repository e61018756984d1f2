#pragma once

#include <span>
#include <string>
#include <vector>

#include "model/layer_sweep.h"

namespace bitsmith {

// Sequences, and the predictions in them that are scored.
class Passages {
 public:
  // Scores the predictions made at positions first_scored to size − 2.
  void add(std::span<const Token> tokens, int64_t first_scored);

  int64_t size() const { return std::ssize(inputs_); }
  // Each lacks its last token, which is only a target.
  std::span<const Sequence> inputs() const { return inputs_; }
  // What each scored position should predict, for all the passages in order.
  std::span<const Token> targets() const { return targets_; }
  // A passage's first place in targets(); of size(), their number.
  int64_t first_target(int64_t passage) const { return first_targets_[passage]; }
  // SHA-256 of the tokens and the scored positions.
  std::string fingerprint() const;

  // The head's input at each scored position, from a sweep of inputs() that has passed the last layer.
  RowStore scored_rows(LayerSweep sweep, const Weights& outer, const SweepOptions& options) const;
  // The same for a whole model, with one layer resident at a time. Several ranks share out the passages. `label` goes
  // on the progress bar.
  RowStore run(Backend& backend, const TensorSource& files, const SweepOptions& options,
               const std::string& label) const;

 private:
  RowStore run_alone(Backend& backend, const TensorSource& files, const SweepOptions& options,
                     const std::string& label) const;
  int64_t scored_in(int64_t passage) const { return first_targets_[passage + 1] - first_targets_[passage]; }

  std::vector<Sequence> inputs_;
  std::vector<Token> targets_;
  std::vector<int64_t> first_targets_{0};
};

}  // namespace bitsmith
