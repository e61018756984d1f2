#pragma once

#include "calibrate/layer_work.h"
#include "calibrate/token_sample.h"

namespace bitsmith {

// Earlier rounding has moved the student's rows. This is the linear map that best takes a norm's output from the
// student's rows to the teacher's, so a reader W should come near W · map. Both streams must stand just before the
// norm. It has no rows if nothing is to be gained, or if no reader is calibrated.
// If some reader is, `damped` gets the Hessian of the norm's output, with every token weighted alike.
RowBuffer fit_input_map(LayerWork& work, const Norm& norm, std::span<const Slot> readers,
                        DampedHessian* damped = nullptr);

// The Hessian of a norm's output, as the student computes it.
Hessian normed_hessian(const LayerWork& work, const Norm& norm, const TokenSample& sample);

}  // namespace bitsmith
