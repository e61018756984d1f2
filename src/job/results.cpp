#include "job/results.h"

#include <algorithm>

#include "base/log.h"
#include "base/markup.h"
#include "base/units.h"
#include "eval/evaluation_report.h"
#include "plan/plan_report.h"

namespace bitsmith {

namespace {

// A name without an owner goes to the account that is logged in.
std::string repository_for(const std::string& path) {
  constexpr size_t kLongest = 96;
  std::string name;
  for (const char letter : folder_name(path).substr(0, kLongest)) {
    const bool plain = std::isalnum(static_cast<unsigned char>(letter)) != 0;
    const bool follows_plain = !name.empty() && name.back() != '-' && name.back() != '.';
    if (plain || follows_plain) name += plain || letter == '.' || letter == '_' ? letter : '-';
  }
  name.erase(name.find_last_not_of("-.") + 1);
  return name.empty() ? "model" : name;
}

std::string upload_command(const Job& job, const Output& output) {
  std::string name = repository_for(output.path);
  const auto repository = [](const Output& other) { return repository_for(other.path); };
  if (std::ranges::count(job.outputs, name, repository) > 1) name = repository_for(name + "-" + output.target);
  const std::string words[] = {"hf", "upload", output.repo.empty() ? name : output.repo,
                               output.path.starts_with('-') ? "./" + output.path : output.path, "."};
  return shell_command(words);
}

Json build_json(const Job& job) {
  const Json evaluation = job.evaluation ? evaluation_json(*job.evaluation) : Json();
  Json json;
  for (const Output& output : job.outputs) {
    Json& entry = json["builds"].emplace_back(Json{{"path", output.path}, {"target", output.target}});
    if (!output.repo.empty()) entry["repo"] = output.repo;
    entry["budget_bytes"] = output.budget_bytes;
    entry["bytes"] = output.budget_bytes;
    if (output.limits.other_bytes > 0) entry["vision"]["bytes"] = output.limits.other_bytes;
    if (!job.evaluation) continue;
    const CardModel& card = job.cards[&output - job.outputs.data()];
    entry.update(evaluation["models"][card.scores - 1]);
    entry.update(report_json(output.report));
    entry["plain"] = evaluation["models"][card.nearest.value() - 1];
    if (card.baseline) entry["baseline"] = evaluation["models"][*card.baseline - 1];
    entry["upload"] = upload_command(job, output);
  }
  json["needs"] = needs_json(job.needs);
  json["notes"] = job.notes;
  if (!job.evaluation) return json;
  json["compared"] = Json(evaluation["models"].end() - std::ssize(job.scored->models()), evaluation["models"].end());
  json["evaluation"] = evaluation;
  return json;
}

std::string result_line(const Job& job, const CardModel& card) {
  const Evaluation& evaluation = job.evaluation.value();
  const auto kl = [&](size_t model) { return evaluation.all_text.value().scores[model].kl.mean; };
  const Output& output = job.outputs[card.scores - 1];
  std::string line =
      fmt::format("{}: {}, KL {:.4f}", printable(output.path), format_size(output.report.bytes), kl(card.scores));
  if (card.baseline && kl(*card.baseline) > 0) {
    const EvaluatedModel& baseline = evaluation.models[*card.baseline];
    line += fmt::format(", {:.2f} times that of {} ({})", kl(card.scores) / kl(*card.baseline), baseline.name,
                        format_size(baseline.bytes + output.report.vision_bytes));
  }
  return line + "\n";
}

std::string build_text(const Job& job) {
  std::string text;
  for (const Output& output : job.outputs) {
    const std::string name = printable(output.path.empty() ? output.target : output.path);
    text += job.evaluation ? fmt::format("{}\n{}\n", name, format_report(output.report))
                           : fmt::format("{}: at most {} ({} bytes)\n", name, format_size(output.budget_bytes),
                                         format_count(output.budget_bytes));
  }
  if (!job.evaluation) {
    text += "\n" + format_needs(job.needs);
    for (const std::string& line : job.notes) text += fmt::format("note: {}\n", printable(line));
    return text;
  }
  text += evaluation_text(*job.evaluation) + "\nTo publish:\n";
  for (const Output& output : job.outputs) text += upload_command(job, output) + "\n";
  text += "\n";
  for (const CardModel& card : job.cards) text += result_line(job, card);
  return text;
}

Report dry_run_report(const Job& job) {
  const Output& output = job.outputs.front();
  for (const std::string& line : output.blueprint.fallbacks) warn("{}", line);
  Report report = report_blueprint(output.blueprint);
  if (job.options.keep_vision) add_vision_tower(job.files(), output.blueprint.type, report);
  report.needs = job.needs;
  report.notes = job.notes;
  if (!job.plans()) return report;
  report.notes.push_back(fmt::format("the table is of mixed-4bit; the real run measures, then chooses bits that fit {}",
                                     format_size(output.budget_bytes)));
  if (!job.calibrates)
    report.notes.emplace_back("this does not calibrate; 'bitsmith build' makes a closer model of the same size");
  return report;
}

}  // namespace

Json job_result(const Job& job) {
  const auto both = [](const Json& json, const std::string& text) { return Json{{"json", json}, {"text", text}}; };
  const Options& options = job.options;
  if (options.is(cmd::kBuild)) return both(build_json(job), build_text(job));
  if (options.is(Options::kFixedBits)) {
    const Report report = options.dry_run ? dry_run_report(job) : job.outputs.front().report;
    return both(report_json(report), format_report(report));
  }
  if (options.dry_run) return both({{"needs", needs_json(job.needs)}}, format_needs(job.needs));
  if (job.evaluation) return both(evaluation_json(*job.evaluation), evaluation_text(*job.evaluation));
  const Plan& plan = job.outputs.front().plan.value();
  return both(plan_json(plan), plan_text(plan));
}

}  // namespace bitsmith
