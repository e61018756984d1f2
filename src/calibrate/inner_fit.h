#pragma once

#include "calibrate/layer_work.h"
#include "calibrate/token_sample.h"

namespace bitsmith {

// Quantizes each of Block::inner on the inputs that the student gives it, and puts it into `tensors`, which has the
// input projections as the student will. `sample` is the first rows of the sweep.
void fit_inner_matrices(LayerWork& work, const Branch& branch, const TokenSample& sample, Tensors& tensors);

// The same for the gates of several streams, into the student's weights.
void fit_inlet(LayerWork& work, const Inlet& inlet, const TokenSample& sample);

}  // namespace bitsmith
