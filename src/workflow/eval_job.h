#pragma once

#include <string>
#include <vector>

#include "eval/evaluation.h"
#include "eval/evaluation_report.h"

namespace bitsmith {

// What `bitsmith eval` takes. Models are folders, hub names or GGUF files.
struct EvalJob {
  std::vector<std::string> models;
  std::string teacher;
  EvalSettings settings;  // its cache_folder is set from use_cache
  bool use_cache = true;
  std::string chart;         // an SVG file to write
  bool overwrite = false;    // the chart
  bool update_card = false;  // write the figures into the README.md of each model that bitsmith wrote
};

// evaluation_json and evaluation_text present the result.
Evaluation run_eval(const EvalJob& job, Backend& backend);

}  // namespace bitsmith
