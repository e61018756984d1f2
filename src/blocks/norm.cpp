#include "blocks/norm.h"

#include "blocks/layer.h"

namespace bitsmith {

Norm::Norm(Layer& layer, const std::string& path, int64_t width, NormOptions options)
    : gain_(layer.declare({.role = path + ".weight", .cols = width, .gain = options.gain, .mean = 1})),
      epsilon_(options.epsilon),
      groups_(options.groups) {}

Norm Norm::without_gain(int64_t width, float epsilon) {
  Norm norm(kNoSlot, epsilon);
  norm.ones_.assign(width, 1);
  return norm;
}

void Norm::forward(const Tensors& tensors, ConstRows x, Rows y, Backend& backend) const {
  if (groups_ > 1) {
    for (int64_t size = x.cols / groups_, first = 0; first < x.cols; first += size) {
      backend.rms_norm(x.slice_cols(first, size), tensors.values(gain_).subspan(first, size), epsilon_,
                       y.slice_cols(first, size));
    }
  } else if (gain_ != kNoSlot || !ones_.empty()) {
    backend.rms_norm(x, gain_ != kNoSlot ? tensors.values(gain_) : std::span(ones_), epsilon_, y);
  } else if (x.data != y.data) {
    backend.copy(x, y);
  }
}

}  // namespace bitsmith
