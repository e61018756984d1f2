#include "workflow/build_card.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/units.h"
#include "checkpoint/model_names.h"
#include "checkpoint/side_files.h"
#include "eval/evaluation_report.h"
#include "report/model_card.h"
#include "workflow/build_settings.h"

namespace bitsmith {

namespace {

// A card is published and may be moved, so nothing in it goes by a path.
Evaluation as_published(const BuildResult& result, const BuiltModel& own, const Json& record) {
  Evaluation evaluation = result.evaluation.value();
  evaluation.teacher_cached = false;
  evaluation.models.front().name = record.at("source").get<std::string>();
  if (record.contains("adapter"))
    evaluation.models.front().name += " + " + record["adapter"]["name"].get<std::string>();
  for (const BuiltModel& build : result.builds) {
    const double bits = evaluation.models[build.scores].bits_per_weight();
    evaluation.models[build.scores].name =
        &build == &own ? "This model" : build.repo.value_or(fmt::format("bitsmith, {:.2f} bits", bits));
  }
  for (EvaluatedModel& model : std::span(evaluation.models).last(result.compared))
    model.name = public_model_name(model.name);
  for (size_t f = 0; f < record.value("text_files", Json()).size(); ++f) {
    evaluation.files[f].name = record["text_files"][f]["name"].get<std::string>();
  }
  return evaluation;
}

std::vector<std::string> chart_series(const BuildResult& result, const Evaluation& evaluation) {
  std::vector<std::string> series(result.builds.size(), "bitsmith");
  series.resize(evaluation.models.size() - 1 - result.compared, "mlx-lm, plain rounding");
  for (const EvaluatedModel& model : std::span(evaluation.models).last(result.compared)) {
    series.emplace_back(model.format.starts_with("GGUF") ? "GGUF" : "");
  }
  return series;
}

CardProof card_proof(const Evaluation& evaluation, const BuiltModel& build) {
  const TextResult& text = evaluation.all_text.value();
  const auto score = [&](size_t m) {
    return CardScore{evaluation.models[m].name, evaluation.models[m].bytes, text.scores[m].kl.mean,
                     text.scores[m].top1_agreement.mean};
  };
  CardProof proof{score(build.scores), score(build.plain_scores)};
  for (size_t m = 1; m < evaluation.models.size(); ++m) {
    if (m != build.scores && m != build.plain_scores) proof.others.push_back(score(m));
  }
  std::ranges::stable_sort(proof.others, {}, &CardScore::bytes);
  for (const TextResult& file : evaluation.files) proof.text += (proof.text.empty() ? "" : ", ") + file.name;
  proof.text = fmt::format("{} tokens of {}", format_count(text.scored_tokens), proof.text);
  proof.tables = evaluation_markdown(evaluation, build.scores);
  return proof;
}

}  // namespace

void write_proven_card(const BuildResult& result, const BuiltModel& build, const Json& record, const fs::path& folder,
                       const fs::path& source_folder) {
  const Evaluation evaluation = as_published(result, build, record);
  // The weights may be from an earlier run with other names for the card.
  const Json staged = read_json(folder / kProvenanceName);
  Json provenance = record;
  for (const char* key : {"recipe", "calibration", "running_memory", "loaders", "report"}) {
    if (staged.contains(key)) provenance[key] = staged[key];
  }
  provenance["evaluation"] = evaluation_json(evaluation);
  provenance["evaluation"].erase("files");
  provenance["evaluation"]["teacher"].erase("cached");
  // A figure that cannot be had is null, as in `eval --json`, and never NaN.
  provenance["evaluation"] = parse_json(dump_json(provenance["evaluation"]), kProvenanceName);
  FileSet files = staged.at("files").get<FileSet>();
  files.insert(kCardChartName);
  provenance["files"] = files;
  write_file(folder / kCardChartName, evaluation_chart(evaluation, chart_series(result, evaluation)));
  write_file(folder / kCardName, render_model_card(provenance, source_folder, card_proof(evaluation, build)));
  write_json(folder / kProvenanceName, provenance);
}

}  // namespace bitsmith
