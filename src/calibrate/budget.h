#pragma once

#include "calibrate/calibrate.h"
#include "model/memory_model.h"

namespace bitsmith {

// How a run keeps within its memory. None of it changes the result.
struct CalibrationBudget {
  Footprint footprint;         // the disk is without the model's own
  int64_t least_bytes = 0;     // with both streams on disk, and one expert at a time
  int64_t further_memory = 0;  // for each model beside the first
  SweepOptions teacher, student;
  bool experts_in_parallel = true;
  SweepOptions kept_inputs = {};
};

// Reads headers only.
CalibrationBudget budget_calibration(const ModelFiles& source, const CalibrationSettings& settings, int64_t tokens,
                                     int threads);

}  // namespace bitsmith
