#pragma once

#include "engine/runner.h"
#include "model/mtp_weights.h"

namespace bitsmith {

// Runs an MTP head beside its model. Its keys, its values and the model's last normed row are one more layer of a
// sequence's state, so a snapshot takes them along.
class MtpRunner {
 public:
  MtpRunner(const Model& model, const MtpWeights& weights, Runner& runner)
      : model_(model), weights_(weights), runner_(runner) {}

  // False for a state that began without this head, which therefore cannot draft.
  bool has_followed(const SequenceState& state) const { return state.layers.size() > model_.layers.size(); }
  // After the model has run `tokens` from `position` on, and given `hidden`.
  void follow(SequenceState& state, int64_t position, std::span<const Token> tokens, ConstRows hidden, Phase phase);
  // The logits of the token after `token`. The state holds `position` tokens, and `depth` drafts were made since.
  std::span<const float> predict(SequenceState& state, int64_t position, int64_t depth, Token token);

 private:
  void run(const Slice& slice, std::span<const Token> tokens, ConstRows hidden, bool keys_only, Phase phase);

  const Model& model_;
  const MtpWeights& weights_;
  Runner& runner_;
  RowBuffer inputs_, outputs_, logits_;
};

}  // namespace bitsmith
