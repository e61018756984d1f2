#pragma once

#include <array>

#include "blocks/layer.h"

namespace bitsmith {

// down(f(gate x) ⊙ up x), or with kReluSquared down(f(up x))
class Mlp : public Block {
 public:
  struct Options {
    int64_t width = 0;
    Nonlinearity nonlinearity = Nonlinearity::kSilu;
    bool bias = false;
    TensorClass tensor_class = TensorClass::kMlp;
    // Without a name for `up`, the first matrix gives the gate and then up.
    std::string gate = "gate_proj", up = "up_proj", down = "down_proj";
    int64_t hidden = 0;  // the width of its input and output, if that is not the layer's

    bool gated() const { return nonlinearity != Nonlinearity::kReluSquared; }
  };

  Mlp(Layer& layer, const std::string& path, const Options& options);

  // Where its slots hold stacks, it runs the first matrix of each.
  void forward(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const override;
  int64_t scratch_floats() const override { return 2 * options_.width; }

  // Its stacks, as the back end takes them.
  Experts experts(const Tensors& tensors) const;
  // Those of gate, up and down; kNoSlot if it has none.
  std::array<Slot, 3> biases() const { return {gate_bias_, up_bias_, output_bias_}; }

 private:
  Options options_;
  Slot gate_, up_ = kNoSlot, gate_bias_, up_bias_;  // the first is the one that passes f
};

}  // namespace bitsmith
