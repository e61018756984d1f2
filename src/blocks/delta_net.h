#pragma once

#include "blocks/layer.h"

namespace bitsmith {

// Linear attention by the gated delta rule, after a short causal convolution.
class GatedDeltaNet : public Block {
 public:
  struct Options {
    DeltaNet sizes;  // its spans are left empty
    // Two input projections in place of four: in_proj_qkvz and in_proj_ba, each ordered by key head.
    bool fused = false;
  };

  GatedDeltaNet(Layer& layer, const std::string& path, const Options& options);

  void forward(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const override;
  void accept(const Tensors& tensors, const AcceptedDrafts& drafts, const Pass& pass) const override;
  bool mixes_tokens() const override { return true; }
  int64_t state_floats(int64_t /*positions*/) const override { return tail_floats() + recurrent_floats(); }
  int64_t scratch_floats() const override {
    return (order_[0].empty() ? 1 : 2) * (sizes_.channels() + 2 * (value_width() + sizes_.value_heads));
  }

 private:
  int64_t value_width() const { return int64_t{sizes_.value_heads} * sizes_.value_dim; }
  int64_t tail_floats() const { return (sizes_.conv_width - 1) * sizes_.channels(); }
  int64_t recurrent_floats() const { return value_width() * sizes_.key_dim; }
  void order_fused_outputs();
  DeltaNet with_weights(const Tensors& tensors) const;
  DeltaInputs project(const Tensors& tensors, ConstRows x, const Pass& pass) const;
  // Returns the output projection's input.
  Rows recur(const Tensors& tensors, const DeltaInputs& inputs, const Pass& pass) const;

  DeltaNet sizes_;
  int layer_;
  Slot conv_, a_log_, dt_bias_, norm_;
  std::vector<int32_t> order_[2];  // of the fused input projections' outputs, to have q, k, v and z, and b and a
};

}  // namespace bitsmith
