#pragma once

#include "calibrate/calibrate.h"
#include "checkpoint/model_writer.h"

// Joins calibration, which knows no files, to the model writer.
namespace bitsmith {

// The blueprint must outlive the result.
CalibrationSettings calibration_settings(const Blueprint& blueprint, int64_t max_memory);

// Writes and commits every tensor of each. All have one source.
std::vector<CalibrationReport> write_calibrated(std::span<ModelWriter* const> writers, std::span<const Sequence> text,
                                                int64_t max_memory, Backend& backend);

}  // namespace bitsmith
