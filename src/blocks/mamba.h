#pragma once

#include "blocks/layer.h"

namespace bitsmith {

// Mamba-2: a short causal convolution, a state space with a step for each token, and a gated norm.
class Mamba : public Block {
 public:
  struct Options {
    StateSpace sizes;  // its spans are left empty
    int taps = 0;
    NormOptions norm = {};
    bool bias = false, conv_bias = false;
  };

  Mamba(Layer& layer, const std::string& path, const Options& options);

  void forward(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const override;
  void accept(const Tensors& tensors, const AcceptedDrafts& drafts, const Pass& pass) const override;
  bool mixes_tokens() const override { return true; }
  int64_t state_floats(int64_t /*positions*/) const override {
    return (taps_ - 1) * sizes_.channels() + recurrent_floats();
  }
  int64_t scratch_floats() const override { return 2 * (sizes_.width() + sizes_.channels()) + sizes_.heads; }

 private:
  int64_t recurrent_floats() const { return sizes_.width() * sizes_.state_dim; }
  ConstRows taps(const Tensors& tensors) const { return {tensors.values(conv_).data(), taps_, sizes_.channels()}; }
  // From the convolution's sums to the state space's output, in scratch.mixed.
  Rows scan(const Tensors& tensors, std::span<const ScanSlice> slices, Rows convolved, ConstRows dt,
            const Pass& pass) const;

  StateSpace sizes_;
  int layer_, taps_;
  Slot input_bias_, conv_, conv_bias_ = kNoSlot, a_log_, dt_bias_, skip_;
  Norm norm_;
};

}  // namespace bitsmith
