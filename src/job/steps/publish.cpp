#include "base/log.h"
#include "eval/evaluation_report.h"
#include "job/cards.h"
#include "job/option_rules.h"
#include "job/steps/steps.h"
#include "model/mtp_weights.h"
#include "plan/plan_report.h"

namespace bitsmith {

namespace {

void publish_models(Job& job) {
  std::vector<StepFolder> folders;
  for (const Output& output : job.outputs) {
    write_card(job, &output - job.outputs.data());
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

void publish_scores(Job& job) {
  const Options& options = job.options;
  for (const CardModel& card : job.cards) update_card(job, card);
  for (const std::string& model : *options.models) {
    if (!options.update_card || takes_card(options, model)) continue;
    note("--update-card leaves {} alone: it is the teacher, or not a folder that bitsmith wrote", model);
  }
  // The roundings were scored for the cards alone.
  job.evaluation->remove_models(1, job.roundings);
  if (options.chart) write_file(resolve_path(*options.chart), evaluation_chart(*job.evaluation));
}

}  // namespace

void publish(Job& job) {
  if (!job.team().leads()) return;
  job.phases.push_back({.run = [&job] {
    if (!job.options.is(cmd::kPlan | cmd::kEval)) return publish_models(job);
    job.inputs.check_unchanged();
    if (job.options.is(cmd::kPlan)) publish_plan(job.options, job.outputs.front().plan.value());
    if (job.options.is(cmd::kEval)) publish_scores(job);
    job.work->finish();
  }});
}

}  // namespace bitsmith
