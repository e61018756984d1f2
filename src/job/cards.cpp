#include "job/cards.h"

#include "base/units.h"
#include "checkpoint/side_files.h"
#include "eval/evaluation_report.h"
#include "hub/repository.h"
#include "job/provenance.h"
#include "report/front_matter.h"
#include "report/model_card.h"

namespace bitsmith {

namespace {

constexpr const char* kOverlapKey = "scored_text_in_calibration";

// A card is published and may be moved, so nothing in it goes by a path.
Evaluation as_published(const Job& job, const CardModel& card) {
  const Options& options = job.options;
  Evaluation evaluation = job.evaluation.value();
  evaluation.teacher_cached = false;
  evaluation.models.front().name =
      job.source->published_name() + (options.adapter ? " + " + published_input(options, *options.adapter) : "");
  for (size_t i = 0; i < job.outputs.size(); ++i) {
    EvaluatedModel& model = evaluation.models[job.cards[i].scores];
    model.name = job.outputs[i].repo.empty() ? fmt::format("bitsmith, {:.2f} bits", model.bits_per_weight())
                                             : job.outputs[i].repo;
  }
  for (EvaluatedModel& model : std::span(evaluation.models).last(job.scored->models().size()))
    model.name = public_model_name(model.name);
  evaluation.models[card.scores].name = "This model";
  for (TextResult& text : evaluation.files) {
    if (!text.shipped && options.text) text.name = published_input(options, text.name);
  }
  for (TaskResult& task : evaluation.tasks) task.name = published_input(options, task.name);
  return evaluation;
}

std::string chart_of(const Job& job, const Evaluation& evaluation) {
  std::vector<std::string> series(job.outputs.size(), "bitsmith");
  for (const EvaluatedModel& model : std::span(evaluation.models).subspan(1 + series.size())) {
    const bool is_rounding = series.size() < job.outputs.size() + job.roundings;
    series.push_back(is_rounding ? model.name.substr(0, model.name.find(' ')) + ", plain rounding"
                     : model.format.starts_with("GGUF") ? "GGUF"
                                                        : "");
  }
  return evaluation_chart(evaluation, series);
}

CardEvaluation figures_of(const Job& job, const Evaluation& evaluation, const CardModel& card) {
  CardEvaluation figures{.tables = evaluation_markdown(evaluation, card.scores)};
  figures.teacher_is_quantized = job.files().is_affine();
  const TextResult& text = evaluation.all_text.value();
  for (size_t m = 1; m < evaluation.models.size(); ++m) {
    CardScore score{evaluation.models[m].name,         {}, evaluation.models[m].bytes, 0, text.scores[m].kl.mean,
                    text.scores[m].top1_agreement.mean};
    if (m <= job.outputs.size()) {
      if (m != card.scores) score.repo = job.outputs[m - 1].repo;
      score.running_memory = running_memory(job.files(), job.outputs[m - 1].report.bytes);
    } else if (const std::string& name = job.evaluation->models[m].name;
               std::ranges::count(job.cards, m, &CardModel::scores) > 0) {
      const Json record = read_provenance(name);
      const Json &repo = member_or_null(record, "repo"),
                 &bytes = member_or_null(member_or_null(record, "report"), "bytes");
      if (m != card.scores && repo.is_string() && is_repository_name(repo.get<std::string>())) score.repo = repo;
      score.running_memory =
          running_memory(job.files(), bytes.is_number_integer() ? bytes.get<int64_t>() : score.bytes);
    }
    figures.scores.insert(m == card.scores ? figures.scores.begin() : figures.scores.end(), std::move(score));
  }
  if (card.baseline) figures.baseline = *card.baseline < card.scores ? *card.baseline : *card.baseline - 1;
  figures.text = fmt::format("{} tokens of {}", format_count(text.scored_tokens), text_description(evaluation));

  return figures;
}

// The share of the scored text that a finished build is known to have been calibrated on, or else -1.
double known_overlap(const Job& job, const Json& record) {
  const TextResult& all = job.evaluation->all_text.value();
  const Json& earlier = member_or_null(record, kOverlapKey);
  if (earlier.is_number() && member_or_null(member_or_null(record, "evaluation"), "token_sha256") == all.token_hash)
    return earlier;
  int64_t windows = 0;
  for (const TextResult& text : job.evaluation->files)
    windows += !text.shipped && was_calibrated_on(record, text.name) ? text.windows : 0;
  return windows > 0 ? real(windows) / real(all.windows) : -1;
}

// Writes the chart, and adds the figures to `record`.
CardEvaluation add_evaluation(const Job& job, const CardModel& card, const fs::path& folder, Json& record) {
  const Evaluation evaluation = as_published(job, card);
  const double seen = job.outputs.empty()                       ? known_overlap(job, record)
                      : job.calibrated_share >= kNotableOverlap ? job.calibrated_share
                                                                : 0;
  record.erase(kOverlapKey);
  if (seen > 0) record[kOverlapKey] = seen;
  // A figure that cannot be had is null, as in `eval --json`, and never NaN.
  Json& json = record["evaluation"] = parse_json(dump_json(evaluation_json(evaluation)), kProvenanceName);
  json.erase("files");
  json["teacher"].erase("cached");
  write_file(folder / kCardChartName, chart_of(job, evaluation));
  CardEvaluation figures = figures_of(job, evaluation, card);
  figures.calibrated_share = seen;
  return figures;
}

}  // namespace

void write_card(const Job& job, size_t output) {
  const fs::path& folder = job.outputs[output].weights.path();
  Json record = provenance_record(job, job.outputs[output]);
  const auto figures =
      job.evaluation ? std::optional(add_evaluation(job, job.cards[output], folder, record)) : std::nullopt;
  write_file(folder / kCardName, render_model_card(record, job.files().folder(), figures));
  FileSet files = files_in(folder);
  files.emplace(kProvenanceName);
  record["files"] = files;
  write_json(folder / kProvenanceName, record);
}

void update_card(const Job& job, const CardModel& card) {
  const fs::path folder = job.evaluation->models[card.scores].name, path = folder / kCardName;
  const std::string text = fs::exists(path) ? read_file(path, kMaxCardBytes) : "";
  Json record = read_provenance(folder);
  const bool readable = !record.empty();
  const CardEvaluation figures = add_evaluation(job, card, folder, record);
  write_file(path, with_evaluation(text, figures));
  if (!readable) return;

  const Json& files = member_or_null(record, "files");
  if (files.is_array() && std::ranges::count(files, Json(kCardChartName)) == 0)
    record["files"].push_back(kCardChartName);
  write_json(folder / kProvenanceName, record);
}

}  // namespace bitsmith
