#pragma once

#include "calibrate/layer_work.h"
#include "calibrate/token_sample.h"

namespace bitsmith {

// One gated MLP: a dense layer's, the shared expert or a routed one.
struct MlpRoles {
  Role gate, up, down;
  int64_t index = 0;
};

// Quantizes gate and up, then fits down to what they now give it. `input_map` is the norm's.
// The teacher has passed the layer and the student has not. Threads may work on different experts.
void fit_mlp(LayerWork& work, const MlpRoles& roles, InputModel inputs, ConstRows input_map, const TokenSample& sample);

// The Hessian of a norm's output, as the student computes it.
Hessian normed_hessian(const LayerWork& work, Role norm, const TokenSample& sample);

}  // namespace bitsmith
