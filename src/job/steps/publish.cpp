#include "base/log.h"
#include "base/units.h"
#include "checkpoint/model_move.h"
#include "checkpoint/side_files.h"
#include "eval/evaluation_report.h"
#include "job/option_rules.h"
#include "job/provenance.h"
#include "job/steps/steps.h"
#include "model/mtp_weights.h"
#include "plan/plan_report.h"
#include "report/model_card.h"

namespace bitsmith {

namespace {

// A card is published and may be moved, so nothing in it goes by a path.
Evaluation as_published(const Job& job, const Output& own, const Json& record) {
  Evaluation evaluation = job.evaluation.value();
  evaluation.teacher_cached = false;
  evaluation.models.front().name = record.at("source").get<std::string>();
  if (record.contains("adapter"))
    evaluation.models.front().name += " + " + record["adapter"]["name"].get<std::string>();
  for (const Output& output : job.outputs) {
    EvaluatedModel& model = evaluation.models[output.scores];
    model.name = &output == &own        ? "This model"
                 : !output.repo.empty() ? output.repo
                                        : fmt::format("bitsmith, {:.2f} bits", model.bits_per_weight());
  }
  for (EvaluatedModel& model : std::span(evaluation.models).last(job.scored->models().size()))
    model.name = public_model_name(model.name);
  for (TextResult& text : std::span(evaluation.files).last(job.options.text.words().size()))
    text.name = published_input(job.options, text.name);
  for (TaskResult& task : evaluation.tasks) task.name = published_input(job.options, task.name);
  return evaluation;
}

std::vector<std::string> chart_series(const Job& job, const Evaluation& evaluation) {
  const size_t compared = job.scored->models().size();
  std::vector<std::string> series(job.outputs.size(), "bitsmith");
  series.resize(evaluation.models.size() - 1 - compared, "mlx-lm, plain rounding");
  for (const EvaluatedModel& model : std::span(evaluation.models).last(compared)) {
    series.emplace_back(model.format.starts_with("GGUF") ? "GGUF" : "");
  }
  return series;
}

CardEvaluation card_evaluation(const Evaluation& evaluation, const Output& build) {
  const TextResult& text = evaluation.all_text.value();
  const auto score = [&](size_t m) {
    return CardScore{evaluation.models[m].name, evaluation.models[m].bytes, text.scores[m].kl.mean,
                     text.scores[m].top1_agreement.mean};
  };
  CardEvaluation card{score(build.scores), score(build.mlx_lm_scores)};
  for (size_t m = 1; m < evaluation.models.size(); ++m) {
    if (m != build.scores && m != build.mlx_lm_scores) card.others.push_back(score(m));
  }
  std::ranges::stable_sort(card.others, {}, &CardScore::bytes);
  for (const TextResult& file : evaluation.files) card.text += (card.text.empty() ? "" : ", ") + file.name;
  card.text = fmt::format("{} tokens of {}", format_count(text.scored_tokens), card.text);
  card.tables = evaluation_markdown(evaluation, build.scores);
  return card;
}

void write_card(const Job& job, const Output& output) {
  const fs::path& folder = output.weights.path();
  Json record = provenance_record(job, output);
  std::optional<CardEvaluation> figures;
  if (job.evaluation) {
    const Evaluation evaluation = as_published(job, output, record);
    // A figure that cannot be had is null, as in `eval --json`, and never NaN.
    record["evaluation"] = parse_json(dump_json(evaluation_json(evaluation)), kProvenanceName);
    record["evaluation"].erase("files");
    record["evaluation"]["teacher"].erase("cached");
    write_file(folder / kCardChartName, evaluation_chart(evaluation, chart_series(job, evaluation)));
    figures = card_evaluation(evaluation, output);
  }
  write_file(folder / kCardName, render_model_card(record, job.files().folder(), figures));
  FileSet files = files_in(folder);
  files.emplace(kProvenanceName);
  record["files"] = files;
  write_json(folder / kProvenanceName, record);
}

void publish_models(Job& job) {
  std::vector<StepFolder> folders;
  for (const Output& output : job.outputs) {
    write_card(job, output);
    folders.push_back(output.weights);
    if (job.options.keep_mtp) folders.push_back(output.mtp_head);
  }
  job.work->publish(folders);
  for (const Output& output : job.outputs) {
    if (job.options.keep_mtp) note("wrote the MTP head to {}", mtp_folder_of(output.path).string());
  }
}

void publish_plan(const Options& options, const Plan& plan) {
  if (options.output) write_recipe(resolve_path(*options.output), plan.recipe, plan_summary_json(plan));
  if (options.chart) write_file(resolve_path(*options.chart), plan_chart(plan));
}

void publish_scores(const Options& options, Evaluation evaluation) {
  if (options.chart) write_file(resolve_path(*options.chart), evaluation_chart(evaluation));
  if (!options.update_card) return;
  for (EvaluatedModel& model : evaluation.models) model.name = published_name(model.name);
  for (TextResult& text : evaluation.files) text.name = published_name(text.name);
  for (TaskResult& task : evaluation.tasks) task.name = published_name(task.name);
  for (size_t m = 1; m < evaluation.models.size(); ++m) {
    const std::string& model = (*options.models)[m - 1];
    if (takes_card(options, model)) {
      Evaluation marked = evaluation;
      marked.models[m].name += " (this model)";
      write_card_evaluation(model, evaluation_markdown(marked, m));
    } else {
      note("--update-card leaves {} alone: it is the teacher, or not a folder that bitsmith wrote", model);
    }
  }
}

}  // namespace

void publish(Job& job) {
  job.phases.push_back({.run = [&job] {
    if (!job.options.is(cmd::kPlan | cmd::kEval)) return publish_models(job);
    job.inputs.check_unchanged();
    if (job.options.is(cmd::kPlan)) publish_plan(job.options, job.outputs.front().plan.value());
    if (job.options.is(cmd::kEval)) publish_scores(job.options, job.evaluation.value());
    job.work->finish();
  }});
}

}  // namespace bitsmith
