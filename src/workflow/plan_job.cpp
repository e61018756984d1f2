#include "workflow/plan_job.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "hub/hub.h"
#include "store/result_cache.h"
#include "workflow/output_file.h"

namespace bitsmith {

Plan run_plan(const PlanJob& job, Backend& backend) {
  if (!job.output.empty()) check_output_file(job.output, "--output", job.overwrite);
  if (!job.chart.empty()) {
    check_output_file(job.chart, "--chart", job.overwrite);
    if (fs::weakly_canonical(fs::absolute(job.chart)) == fs::weakly_canonical(fs::current_path() / job.output)) {
      fail(ErrorKind::kUsage, "--chart and --output are both {}; give two names", job.chart);
    }
  }
  PlanSettings settings = job.settings;
  settings.cache_folder = job.use_cache ? default_cache_folder() : fs::path();
  // An impossible target is found before any weights are downloaded.
  check_plan(ModelFiles(ModelHeaders(job.source).folder()), settings);

  const Plan plan = make_plan(ModelFiles(resolve_model(job.source)), settings, backend);
  if (!job.output.empty()) write_recipe(job.output, plan.recipe, plan_summary_json(plan));
  if (!job.chart.empty()) write_file(job.chart, plan_chart(plan));
  return plan;
}

}  // namespace bitsmith
