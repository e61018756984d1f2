#include "workflow/eval_job.h"

#include "base/error.h"
#include "base/log.h"
#include "base/safe_write.h"
#include "checkpoint/model_names.h"
#include "format/gguf_set.h"
#include "hub/hub.h"
#include "report/model_card.h"
#include "store/paths.h"
#include "store/result_cache.h"
#include "workflow/output_file.h"
#include "workflow/provenance.h"

namespace bitsmith {

namespace {

void check_eval_job(const EvalJob& job) {
  if (job.models.empty()) fail(ErrorKind::kUsage, "no model was given; name at least one");
  check_eval_settings(job.settings);
  if (!job.chart.empty() && job.settings.text_files.empty() && !job.settings.task_files.empty()) {
    fail(ErrorKind::kUsage, "--chart shows KL, which tasks do not give; add --text");
  }
}

// `model` is as the user gave it, so a hub name has no card here.
bool takes_card(const std::string& model, const EvalJob& job) {
  return is_own_build(model) && !is_same_file(model, job.teacher);
}

void check_card(const std::string& model, const Inputs& inputs) {
  // A card that is a link is replaced, not written through.
  const fs::path card = fs::path(model) / kCardName;
  inputs.check_output_file(card, fmt::format("--update-card: {}", card.string()));
  if (fs::exists(card) && !fs::is_regular_file(card)) {
    fail(ErrorKind::kInput, "--update-card: {} is not a plain file; move it", card.string());
  }
  check_replaceable(card);
}

// Returns what the job reads. `teacher` and `models` are paths, or still hub names.
Inputs check_eval_outputs(const EvalJob& job, const fs::path& teacher, std::span<const fs::path> models) {
  Inputs inputs;
  inputs.add_files(job.settings.text_files).add_files(job.settings.task_files).add_model(teacher);
  for (const std::string& model : job.models) {
    if (job.update_card && takes_card(model, job)) check_card(model, inputs);
  }
  for (const fs::path& model : models) {
    if (!is_gguf_path(model)) {
      inputs.add_model(model);
      continue;
    }
    const GgufSet gguf(model);
    for (const fs::path& part : gguf.paths()) inputs.add_file(part);
  }
  if (!job.chart.empty()) check_output_file(job.chart, "--chart", inputs, job.overwrite);
  return inputs;
}

// A card is published, so it names files without the folders above them.
Evaluation with_short_names(Evaluation evaluation) {
  for (EvaluatedModel& model : evaluation.models) model.name = published_name(model.name);
  for (TextResult& text : evaluation.files) text.name = published_name(text.name);
  for (TaskResult& task : evaluation.tasks) task.name = published_name(task.name);
  return evaluation;
}

void update_cards(const EvalJob& job, const Evaluation& evaluation) {
  const std::string markdown = evaluation_markdown(with_short_names(evaluation));
  for (const std::string& model : job.models) {
    if (takes_card(model, job)) {
      write_card_evaluation(model, markdown);
    } else {
      note("--update-card leaves {} alone: it is the teacher, or not a folder that bitsmith wrote", model);
    }
  }
}

}  // namespace

Evaluation run_eval(const EvalJob& job, Backend& backend) {
  check_eval_job(job);
  std::vector<fs::path> paths(job.models.begin(), job.models.end());
  // Before any download, and again with what was downloaded.
  check_eval_outputs(job, job.teacher, paths);
  const NamedModel teacher{job.teacher, resolve_model(job.teacher)};
  std::vector<NamedModel> models;
  for (fs::path& path : paths) {
    const std::string name = path.string();
    if (!is_gguf_path(path)) path = resolve_model(name);
    models.push_back({name, path});
    warn_of_calibration_text(name, path, job.settings.text_files);
  }
  const Inputs inputs = check_eval_outputs(job, teacher.path, paths);
  EvalSettings settings = job.settings;
  settings.cache_folder = job.use_cache ? default_cache_folder() : fs::path();

  Evaluation evaluation = inputs.watching([&] { return evaluate(backend, teacher, models, settings); });
  if (!job.chart.empty()) write_file(resolve_path(job.chart), evaluation_chart(evaluation));
  if (job.update_card) update_cards(job, evaluation);
  return evaluation;
}

}  // namespace bitsmith
