#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "backend/backend.h"
#include "plan/measurements.h"
#include "recipe/blueprint.h"

// Quantizing in memory, to see what a choice would cost. These take a tensor's matrices in their mapped files.
namespace bitsmith {

// As `choice` says, which has a spec. A weight that is not finite is an error that names the tensor.
std::vector<Quantized> quantize_for_trial(std::span<const MatrixView> matrices, const TensorChoice& choice,
                                          Backend& backend);

// Every width and group that fits the tensor, against the spec of `choice`, from a sample of its rows.
std::vector<SpecError> measure_error_ratios(std::span<const MatrixView> matrices, const TensorChoice& choice,
                                            Backend& backend);

}  // namespace bitsmith
