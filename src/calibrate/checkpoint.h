#pragma once

#include "calibrate/calibrate.h"

namespace bitsmith {

// The state between two layers, in a work folder. With an empty folder name it keeps nothing.
class Checkpoint {
 public:
  Checkpoint(fs::path folder, ThreadPool& pool) : folder_(std::move(folder)), pool_(pool) {}

  // Returns the number of finished layers. If that is 0, `streams` and `report` are as they were.
  // State from other text or another version is removed.
  int restore(Streams& streams, CalibrationReport& report) const;
  // A kill at any moment leaves this state or the one before.
  void save(int finished_layers, const Streams& streams, const CalibrationReport& report) const;

 private:
  fs::path record_path() const { return folder_ / "calibration.json"; }
  fs::path rows_path(int finished_layers) const;

  fs::path folder_;
  ThreadPool& pool_;
};

}  // namespace bitsmith
