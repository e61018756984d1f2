#pragma once

#include <string>

#include "plan/plan.h"
#include "plan/plan_report.h"

namespace bitsmith {

// What `bitsmith plan` takes.
struct PlanJob {
  std::string source;     // a folder or a hub name
  std::string output;     // the recipe file to write, if any
  PlanSettings settings;  // its cache_folder is set from use_cache
  bool use_cache = true;
  std::string chart;  // an SVG file to write
  bool overwrite = false;
};

// plan_json and plan_text present the result.
Plan run_plan(const PlanJob& job, Backend& backend);

}  // namespace bitsmith
