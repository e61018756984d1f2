#include "blocks/causal_convolution.h"

namespace bitsmith {

void CausalConvolution::forward(ConstRows taps, ConstRows x, Rows out, const Pass& pass) const {
  std::vector<ConvolutionSlice>& slices = pass.scratch.convolution_slices;
  slices.clear();
  for (const Slice& slice : pass.batch) {
    std::vector<float>& last_inputs = pass.state_of(state, slices.size()).*tail;
    last_inputs.resize((taps.rows - 1) * taps.cols);
    slices.push_back({last_inputs.data(), slice.length, slice.drafts});
  }
  pass.backend.convolve(taps, slices, x, out);
}

void CausalConvolution::accept(ConstRows taps, const AcceptedDrafts& drafts, int64_t first_col, Rows out,
                               const Pass& pass) const {
  const ConvolutionSlice slice{(drafts.state.layers[state].*tail).data(), drafts.count};
  pass.backend.convolve(taps, {&slice, 1}, pass.drafted(state, drafts).slice_cols(first_col, taps.cols), out);
}

}  // namespace bitsmith
