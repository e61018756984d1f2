#pragma once

#include "calibrate/layer_work.h"

namespace bitsmith {

// Earlier rounding has moved the student's rows. This is the linear map that best takes a norm's output from the
// student's rows to the teacher's, so a reader W should come near W · map. Both streams must stand just before the
// norm. It has no rows if nothing is to be gained, or if no reader is calibrated.
// If some reader is, `inputs` gets the statistics of the norm's output, with every token weighted alike.
RowBuffer fit_input_map(LayerWork& work, Role norm, std::span<const Role> readers, InputModel* inputs = nullptr);

}  // namespace bitsmith
