#pragma once

#include "blocks/layer.h"

namespace bitsmith {

// down(f(gate x) ⊙ up x)
class Mlp : public Block {
 public:
  struct Options {
    int64_t width = 0;
    Nonlinearity nonlinearity = Nonlinearity::kSilu;
    bool bias = false;
    TensorClass tensor_class = TensorClass::kMlp;
  };

  Mlp(Layer& layer, const std::string& path, const Options& options);

  // Where its slots hold stacks, it runs the first matrix of each.
  void forward(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const override;
  int64_t scratch_floats() const override { return 2 * options_.width; }

  // Its stacks, as the back end takes them.
  Experts experts(const Tensors& tensors) const {
    return {tensors.stack(gate_), tensors.stack(up_), tensors.stack(writer_), options_.nonlinearity};
  }

 private:
  Options options_;
  Slot gate_, up_, gate_bias_, up_bias_, down_bias_;
};

}  // namespace bitsmith
