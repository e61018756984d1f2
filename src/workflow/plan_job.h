#pragma once

#include <string>

#include "plan/plan.h"
#include "plan/plan_report.h"
#include "report/needs.h"

namespace bitsmith {

// What `bitsmith plan` takes.
struct PlanJob {
  std::string source;  // a folder or a hub name
  std::optional<std::string> adapter;
  std::string output;     // the recipe file to write, if any
  PlanSettings settings;  // its cache_folder is set from use_cache
  bool use_cache = true;
  std::string chart;  // an SVG file to write
  bool overwrite = false;
};

// plan_json and plan_text present the result.
Plan run_plan(const PlanJob& job, Backend& backend);
// What that would take. It reads headers only, and refuses what run_plan would refuse before its work.
Needs estimate_plan_job(const PlanJob& job, Backend& backend);

}  // namespace bitsmith
