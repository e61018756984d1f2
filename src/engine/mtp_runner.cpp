#include "engine/mtp_runner.h"

#include <algorithm>

namespace bitsmith {

void MtpRunner::run(const Slice& slice, std::span<const Token> tokens, ConstRows hidden, bool keys_only, Phase phase) {
  const Pass pass = runner_.pass({&slice, 1}, phase);
  embed(model_.outer, tokens, outputs_.resize(hidden.rows, hidden.cols), pass);
  weights_.forward(hidden, outputs_, keys_only, pass);
}

// The head's row at a position needs the next token, so it stays one behind the model.
void MtpRunner::follow(SequenceState& state, int64_t position, std::span<const Token> tokens, ConstRows hidden,
                       Phase phase) {
  if (position > 0 && !has_followed(state)) return;
  state.layers.resize(model_.layers.size() + 1);
  std::vector<float>& last = state.layers.back().recurrent;
  const Rows inputs = inputs_.resize(hidden.rows + 1, hidden.cols);
  std::ranges::copy(last, inputs[0]);
  copy_rows(head_input(model_.outer, hidden, runner_.pass({}, phase)), inputs.slice_rows(1, hidden.rows));
  last.assign(inputs[hidden.rows], inputs[hidden.rows] + hidden.cols);
  const int64_t skipped = position == 0 ? 1 : 0, rows = hidden.rows - skipped;
  if (rows == 0) return;
  run({&state, position + skipped - 1, rows}, tokens.subspan(skipped), inputs.slice_rows(skipped, rows), true, phase);
}

std::span<const float> MtpRunner::predict(SequenceState& state, int64_t position, int64_t depth, Token token) {
  const Rows input = inputs_.resize(1, model_.config().hidden);
  std::copy_n(depth == 0 ? state.layers.back().recurrent.data() : outputs_[0], input.cols, input[0]);
  run({&state, position - 1 + depth, 1}, {&token, 1}, input, false, Phase::kDecode);
  const Product logits = product_into(logits_, model_.outer.matrix(kHeadSlot), outputs_);
  runner_.pass({}, Phase::kDecode).project(Operation::kHead, outputs_, {logits});
  return logits.y.row(0);
}

}  // namespace bitsmith
