#pragma once

#include "calibrate/layer_work.h"

namespace bitsmith {

// A tied head is also the embedding, whose errors reach the first layer's input projections. This adds what they cost
// there to the Hessian of the head's input.
void weigh_as_embedding(DampedHessian& hessian, const Weights& first_layer, Backend& backend);

}  // namespace bitsmith
