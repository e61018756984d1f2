#pragma once

#include "blocks/layer.h"

namespace bitsmith {

// out_proj(c ⊙ conv(b ⊙ x)), where in_proj gives b, c and x, and the convolution is causal and takes each channel
// alone.
class ShortConvolution : public Block {
 public:
  struct Options {
    int taps = 0;
    bool bias = false;
  };

  ShortConvolution(Layer& layer, const std::string& path, const Options& options);

  void forward(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const override;
  void accept(const Tensors& tensors, const AcceptedDrafts& drafts, const Pass& pass) const override;
  bool mixes_tokens() const override { return true; }
  int64_t state_floats(int64_t /*positions*/) const override { return (taps_ - 1) * channels_; }
  int64_t scratch_floats() const override { return 4 * channels_; }

 private:
  int layer_;
  int64_t taps_, channels_;
  Slot conv_, input_bias_, conv_bias_ = kNoSlot;
};

}  // namespace bitsmith
