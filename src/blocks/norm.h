#pragma once

#include "blocks/pass.h"

namespace bitsmith {

struct Layer;

struct NormOptions {
  float epsilon = 0;
  Gain gain = Gain::kPlain;
};

// RMS norm. Rows wider than its gain are normalized one head at a time.
class Norm {
 public:
  Norm(Layer& layer, const std::string& path, int64_t width, NormOptions options);

  // y may be x.
  void forward(const Tensors& tensors, ConstRows x, Rows y, Backend& backend) const {
    backend.rms_norm(x, tensors.values(gain_), epsilon_, y);
  }
  Slot gain() const { return gain_; }

 private:
  Slot gain_;
  float epsilon_;
};

}  // namespace bitsmith
