#pragma once

#include "blocks/pass.h"

namespace bitsmith {

// A convolution of each column by itself, whose last inputs are part of a sequence's state.
struct CausalConvolution {
  int state = 0;  // see SequenceState::layers
  std::vector<float> LayerState::* tail = &LayerState::conv_tail;

  // `taps` has a row for each input, the oldest first.
  void forward(ConstRows taps, ConstRows x, Rows out, const Pass& pass) const;
  // Advances over accepted drafts. Their inputs are the columns from `first_col` on of what Pass::keep_drafted kept.
  void accept(ConstRows taps, const AcceptedDrafts& drafts, int64_t first_col, Rows out, const Pass& pass) const;
};

}  // namespace bitsmith
