#pragma once

#include "blocks/pass.h"

namespace bitsmith {

struct Layer;

struct NormOptions {
  float epsilon = 0;
  Gain gain = Gain::kPlain;
  int groups = 1;  // equal runs of the gain, each normalized by itself
};

// RMS norm. Rows wider than its gain are normalized one head at a time.
class Norm {
 public:
  // No norm: rows pass as they are.
  Norm() = default;
  Norm(Layer& layer, const std::string& path, int64_t width, NormOptions options);
  // With a gain that was declared under another name than PATH.weight.
  Norm(Slot gain, float epsilon) : gain_(gain), epsilon_(epsilon) {}
  static Norm without_gain(int64_t width, float epsilon);

  // y may be x.
  void forward(const Tensors& tensors, ConstRows x, Rows y, Backend& backend) const;
  // kNoSlot if it has none.
  Slot gain() const { return gain_; }

 private:
  Slot gain_ = kNoSlot;
  float epsilon_ = 0;
  int groups_ = 1;
  std::vector<float> ones_;
};

}  // namespace bitsmith
