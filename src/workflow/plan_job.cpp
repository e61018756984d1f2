#include "workflow/plan_job.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "hub/hub.h"
#include "store/paths.h"
#include "store/result_cache.h"
#include "workflow/output_file.h"

namespace bitsmith {

namespace {

// Empty where none is wanted.
struct PlanFiles {
  fs::path recipe, chart;
};

PlanFiles check_plan_files(const PlanJob& job, const Inputs& inputs) {
  PlanFiles files;
  if (!job.output.empty()) files.recipe = check_output_file(job.output, "--output", inputs, job.overwrite);
  if (!job.chart.empty()) files.chart = check_output_file(job.chart, "--chart", inputs, job.overwrite);
  if (!files.recipe.empty() && !files.chart.empty() && is_same_file(files.recipe, files.chart)) {
    fail(ErrorKind::kUsage, "--chart and --output are both {}; give two names", job.chart);
  }
  return files;
}

}  // namespace

Plan run_plan(const PlanJob& job, Backend& backend) {
  Inputs inputs;
  inputs.add_files(job.settings.calibration.files).add_model(job.source);
  const PlanFiles files = check_plan_files(job, inputs);
  PlanSettings settings = job.settings;
  settings.cache_folder = job.use_cache ? default_cache_folder() : fs::path();
  {
    // An impossible target or memory limit is found before any weights are downloaded.
    const ModelHeaders headers(job.source);
    const ModelFiles source(headers.folder());
    check_plan(source, settings);
    estimate_plan_memory(source, settings, backend.pool().size());
  }

  const fs::path source = resolve_model(job.source);
  if (source != job.source) check_plan_files(job, inputs.add_model(source));
  Plan plan = inputs.watching([&] { return make_plan(ModelFiles(source), settings, backend); });
  if (!files.recipe.empty()) write_recipe(files.recipe, plan.recipe, plan_summary_json(plan));
  if (!files.chart.empty()) write_file(files.chart, plan_chart(plan));
  return plan;
}

}  // namespace bitsmith
