#pragma once

#include "calibrate/calibrate.h"

namespace bitsmith {

// How a run keeps within its memory. None of it changes the result.
struct CalibrationBudget {
  CalibrationEstimate estimate;
  int64_t least_bytes = 0;     // with both streams on disk, and one expert at a time
  int64_t parallel_bytes = 0;  // what an expert for each thread adds
  SweepOptions teacher, student;
  bool experts_in_parallel = true;
};

CalibrationBudget budget_calibration(const ModelFiles& source, const CalibrationSettings& settings, int64_t tokens,
                                     int threads);

}  // namespace bitsmith
