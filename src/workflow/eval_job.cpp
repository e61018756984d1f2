#include "workflow/eval_job.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/safe_write.h"
#include "checkpoint/model_names.h"
#include "corpus/own_text.h"
#include "corpus/writing_budget.h"
#include "model/memory_model.h"
#include "report/model_card.h"
#include "store/paths.h"
#include "store/result_cache.h"
#include "workflow/output_file.h"
#include "workflow/phase_costs.h"
#include "workflow/provenance.h"
#include "workflow/scored_models.h"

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

// Returns what the job reads. `models` are paths, or still hub names.
Inputs check_eval_outputs(const EvalJob& job, Inputs inputs, std::span<const fs::path> models) {
  for (const std::string& model : job.models) {
    if (job.update_card && takes_card(model, job)) check_card(model, inputs);
  }
  for (const fs::path& model : models) add_scored_model(inputs, model);
  if (!job.chart.empty()) check_output_file(job.chart, "--chart", inputs, job.overwrite);
  return inputs;
}

// All that the job reads but the models.
Inputs checked_eval_inputs(const EvalJob& job) {
  check_eval_job(job);
  Inputs inputs;
  inputs.add_files(job.settings.text_files).add_files(job.settings.task_files);
  inputs.add_model(job.teacher).add_model(job.adapter.value_or(""));
  check_eval_outputs(job, inputs, std::vector<fs::path>(job.models.begin(), job.models.end()));
  return inputs;
}

// A job whose text has been read, and whose weights have not.
struct PreparedEval {
  // The models are opened twice if `check_models` is set, so it is only where their sizes matter.
  PreparedEval(const EvalJob& job, bool check_models, Backend& backend)
      : inputs(checked_eval_inputs(job)), teacher(job.teacher, "main", job.adapter), scored(job.models) {
    const ModelFiles& files = teacher.files();
    TextReader reader(files.folder(), files.config().vocab);
    input = read_eval_files(reader, job.settings);
    load = eval_load(input, job.settings);
    load.models = std::ssize(job.models);
    if (check_models || scored.download_bytes() + teacher.download_bytes() > 0) {
      load.largest_bytes = scored.check(job.teacher, files, reader.tokenizer());
    }
    const int64_t max_memory = job.max_memory.value_or(0);
    PhaseCosts costs(teacher, max_memory, backend);
    const auto writing = [&] {
      if (!input.empty()) return int64_t{0};
      const int64_t reply = OwnTextOptions().max_reply_tokens;
      const WritingBudget budget = budget_writing(files, reply, max_memory, "give --text");
      PhaseCost phase = costs.writing(files, {load.tokens, reply, budget.replies, files.bytes()});
      phase.memory_bytes = budget.memory_bytes;
      return costs.add(phase, phase.disk_bytes);
    };
    peak_of_phases({[&] { return costs.start(scored.download_bytes()); }, writing,
                    [&] { return costs.add(costs.evaluating(load, 0)); }});
    needs = costs.needs();
  }

  Inputs inputs;
  Source teacher;
  ScoredModels scored;
  EvalInput input;
  EvalLoad load;
  Needs needs;
};

// A card is published, so it names files without the folders above them.
Evaluation with_short_names(Evaluation evaluation) {
  for (EvaluatedModel& model : evaluation.models) model.name = published_name(model.name);
  for (TextResult& text : evaluation.files) text.name = published_name(text.name);
  for (TaskResult& task : evaluation.tasks) task.name = published_name(task.name);
  return evaluation;
}

void update_cards(const EvalJob& job, const Evaluation& evaluation) {
  for (size_t m = 1; m <= job.models.size(); ++m) {
    const std::string& model = job.models[m - 1];
    if (takes_card(model, job)) {
      Evaluation marked = with_short_names(evaluation);
      marked.models[m].name += " (this model)";
      write_card_evaluation(model, evaluation_markdown(marked, m));
    } else {
      note("--update-card leaves {} alone: it is the teacher, or not a folder that bitsmith wrote", model);
    }
  }
}

}  // namespace

EvalResult run_eval(const EvalJob& job, Backend& backend) {
  PreparedEval prepared(job, job.dry_run || job.max_memory, backend);
  if (job.dry_run) {
    warn_if_machine_is_too_small(prepared.needs, {});
    return {prepared.needs};
  }
  note_needs_if_long(prepared.needs);
  Source& teacher = prepared.teacher;
  teacher.download(prepared.inputs);
  prepared.scored.download();
  std::vector<fs::path> paths;
  for (const NamedModel& model : prepared.scored.models()) {
    paths.push_back(model.path);
    warn_of_calibration_text(model.name, model.path, job.settings.text_files);
  }
  const Inputs inputs = check_eval_outputs(job, prepared.inputs, paths);
  const int64_t max_memory = job.max_memory.value_or(0);
  EvalSettings settings = job.settings;
  settings.cache_folder = job.use_cache ? default_cache_folder() : fs::path();
  if (max_memory > 0)
    settings.sweep = budget_evaluation(teacher.files(), prepared.load, max_memory, backend.pool().size()).sweep;

  Evaluation evaluation = inputs.watching([&] {
    teacher.merge({}, backend);
    return evaluate(backend, job.teacher, teacher.files(), prepared.scored.models(), std::move(prepared.input),
                    settings, max_memory);
  });
  if (!job.chart.empty()) write_file(resolve_path(job.chart), evaluation_chart(evaluation));
  if (job.update_card) update_cards(job, evaluation);
  return {prepared.needs, std::move(evaluation)};
}

Json eval_result_json(const EvalResult& result) {
  return result.evaluation ? evaluation_json(*result.evaluation) : Json{{"needs", needs_json(result.needs)}};
}

std::string eval_result_text(const EvalResult& result) {
  return result.evaluation ? evaluation_text(*result.evaluation) : format_needs(result.needs);
}

}  // namespace bitsmith
