#include "workflow/plan_job.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "model/memory_model.h"
#include "plan/saved_sensitivity.h"
#include "store/paths.h"
#include "store/result_cache.h"
#include "workflow/output_file.h"
#include "workflow/phase_costs.h"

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

Inputs plan_inputs(const PlanJob& job) {
  Inputs inputs;
  inputs.add_files(job.settings.calibration.files).add_model(job.source).add_model(job.adapter.value_or(""));
  return inputs;
}

Needs plan_needs(const PlanSettings& settings, const Source& source, Backend& backend) {
  check_plan(source.files(), settings);
  PhaseCosts costs(source, settings.calibration.max_memory, backend);
  const CalibrationRequest text = plan_text_request(settings);
  peak_of_phases({[&] { return costs.start(); }, [&] { return costs.add(costs.getting_text(text)); },
                  [&] { return costs.add(costs.measuring(settings)); }});
  return costs.needs();
}

}  // namespace

Needs estimate_plan_job(const PlanJob& job, Backend& backend) {
  check_plan_files(job, plan_inputs(job));
  Needs needs = plan_needs(job.settings, Source(job.source, "main", job.adapter), backend);
  warn_if_machine_is_too_small(needs, {});
  return needs;
}

Plan run_plan(const PlanJob& job, Backend& backend) {
  Inputs inputs = plan_inputs(job);
  check_plan_files(job, inputs);
  PlanSettings settings = job.settings;
  settings.cache_folder = job.use_cache ? default_cache_folder() : fs::path();
  Source source(job.source, "main", job.adapter);
  note_needs_if_long(plan_needs(settings, source, backend));
  source.download(inputs);
  const PlanFiles files = check_plan_files(job, inputs);
  Plan plan = inputs.watching([&] {
    source.merge({}, backend);
    return make_plan(source.files(), settings, backend);
  });
  if (!files.recipe.empty()) write_recipe(files.recipe, plan.recipe, plan_summary_json(plan));
  if (!files.chart.empty()) write_file(files.chart, plan_chart(plan));
  return plan;
}

}  // namespace bitsmith
