#include "workflow/eval_job.h"

#include "base/error.h"
#include "hub/hub.h"
#include "report/model_card.h"
#include "store/result_cache.h"
#include "workflow/output_file.h"

namespace bitsmith {

namespace {

void check_eval_job(const EvalJob& job) {
  if (job.models.empty()) fail(ErrorKind::kUsage, "no model was given; name at least one");
  check_eval_settings(job.settings);
  if (!job.chart.empty()) {
    if (job.settings.text_files.empty() && !job.settings.task_files.empty()) {
      fail(ErrorKind::kUsage, "--chart shows KL, which tasks do not give; add --text");
    }
    check_output_file(job.chart, "--chart", job.overwrite);
  }
  if (!job.update_card) return;
  for (const std::string& model : job.models) {
    std::error_code not_a_folder;
    if (!fs::is_directory(model) || fs::equivalent(model, job.teacher, not_a_folder)) {
      fail(ErrorKind::kUsage,
           "--update-card writes into each model, and {} is the teacher or not a folder; leave it out", model);
    }
  }
}

// A card is published, so it names files without the folders above them.
Evaluation with_short_names(Evaluation evaluation) {
  const auto shorten = [](std::string& name) {
    if (!fs::exists(name)) return;
    const fs::path path = fs::absolute(name).lexically_normal();
    name = (path.has_filename() ? path : path.parent_path()).filename().string();
  };
  for (EvaluatedModel& model : evaluation.models) shorten(model.name);
  for (TextResult& text : evaluation.files) shorten(text.name);
  for (TaskResult& task : evaluation.tasks) shorten(task.name);
  return evaluation;
}

}  // namespace

Evaluation run_eval(const EvalJob& job, Backend& backend) {
  check_eval_job(job);
  const NamedModel teacher{job.teacher, resolve_model(job.teacher)};
  std::vector<NamedModel> models;
  models.reserve(job.models.size());
  for (const std::string& model : job.models) models.push_back({model, resolve_model(model)});
  EvalSettings settings = job.settings;
  settings.cache_folder = job.use_cache ? default_cache_folder() : fs::path();

  Evaluation evaluation = evaluate(backend, teacher, models, settings);
  if (!job.chart.empty()) write_file(job.chart, evaluation_chart(evaluation));
  if (job.update_card) {
    const std::string markdown = evaluation_markdown(with_short_names(evaluation));
    for (const NamedModel& model : models) write_card_evaluation(model.folder, markdown);
  }
  return evaluation;
}

}  // namespace bitsmith
