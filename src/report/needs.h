#pragma once

#include <string>
#include <utility>
#include <vector>

#include "base/json.h"

namespace bitsmith {

struct PhaseCost {
  std::string name;  // such as "calibrate"
  double seconds = 0;
  int64_t memory_bytes = 0;
  int64_t disk_bytes = 0;   // all that the job holds then, but for its downloads
  std::string detail = {};  // what the time depends on
};

// What a run will need, phase by phase. Memory and disk err on the high side.
struct Needs {
  std::vector<PhaseCost> phases;
  int64_t download_bytes = 0;
  std::string device, why_no_gpu;  // as the back end gives them; empty for a job that runs no model
  int ranks = 1;
  std::vector<std::pair<std::string, double>> other_efforts;  // in a dry run, the seconds with each

  double seconds() const;
  int64_t memory_bytes() const;
  int64_t disk_bytes() const;
};

Json needs_json(const Needs& needs);
// The table for a terminal.
std::string format_needs(const Needs& needs);
// The same on standard error.
void note_needs(const Needs& needs);
// Only its line on the device.
void note_device(const Needs& needs);

}  // namespace bitsmith
