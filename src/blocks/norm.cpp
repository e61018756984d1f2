#include "blocks/norm.h"

#include "blocks/layer.h"

namespace bitsmith {

Norm::Norm(Layer& layer, const std::string& path, int64_t width, NormOptions options)
    : gain_(layer.declare({.role = path + ".weight", .cols = width, .gain = options.gain, .mean = 1})),
      epsilon_(options.epsilon) {}

Norm Norm::without_gain(int64_t width, float epsilon) {
  Norm norm(kNoSlot, epsilon);
  norm.ones_.assign(width, 1);
  return norm;
}

void Norm::forward(const Tensors& tensors, ConstRows x, Rows y, Backend& backend) const {
  if (gain_ != kNoSlot || !ones_.empty()) {
    backend.rms_norm(x, gain_ != kNoSlot ? tensors.values(gain_) : std::span(ones_), epsilon_, y);
  } else if (x.data != y.data) {
    backend.copy(x, y);
  }
}

}  // namespace bitsmith
