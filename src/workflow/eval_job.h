#pragma once

#include <string>
#include <vector>

#include "eval/evaluation.h"
#include "eval/evaluation_report.h"
#include "report/needs.h"

namespace bitsmith {

// What `bitsmith eval` takes. Models are folders, hub names or GGUF files.
struct EvalJob {
  std::vector<std::string> models;
  std::string teacher;
  std::optional<std::string> adapter;  // of the teacher
  std::optional<int64_t> max_memory;
  EvalSettings settings;  // its cache_folder is set from use_cache
  bool use_cache = true;
  std::string chart;         // an SVG file to write
  bool overwrite = false;    // the chart
  bool update_card = false;  // write the figures into the README.md of each model that bitsmith wrote
  bool dry_run = false;
};

struct EvalResult {
  Needs needs;
  std::optional<Evaluation> evaluation;  // none in a dry run, which reads the text and the models' headers
};

EvalResult run_eval(const EvalJob& job, Backend& backend);
Json eval_result_json(const EvalResult& result);
std::string eval_result_text(const EvalResult& result);

}  // namespace bitsmith
