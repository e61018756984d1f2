#pragma once

#include "blocks/layer.h"

namespace bitsmith {

// A head for multi-token prediction. From the model's normed output at one position and the embedding of the next
// token, it makes the same for the next position, which the model's own head turns into a guess of the token after
// that.
struct MtpHead {
  // The caller adds the layer's branches. Its state lies beside that of the model's `layers`.
  MtpHead(int64_t hidden, int layers, NormOptions norm);

  // With their names in a file of their own.
  std::vector<TensorInfo> tensors() const;

  // The batch's positions are those of `hidden`. `embedded` becomes the result. With `keys_only`, the rows are only
  // added to the cache.
  void forward(const Tensors& outer_tensors, const Tensors& layer_tensors, ConstRows hidden, Rows embedded,
               bool keys_only, Pass pass) const;

  Layer outer, layer;
  Norm embedding_norm, hidden_norm, final_norm;
  Slot join;
};

}  // namespace bitsmith
