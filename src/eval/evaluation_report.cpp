#include "eval/evaluation_report.h"

#include <fmt/format.h>

#include <cmath>
#include <vector>

#include "base/log.h"
#include "base/markup.h"
#include "base/units.h"
#include "corpus/shipped_text.h"

namespace bitsmith {

namespace {

struct ReportSection {
  std::string caption;
  Table table;
};

std::string with_error(Estimate value, int decimals, double scale = 1) {
  const std::string mean = fmt::format("{:.{}f}", scale * value.mean, decimals);
  return std::isnan(value.standard_error) ? mean
                                          : fmt::format("{} +- {:.{}f}", mean, scale * value.standard_error, decimals);
}

std::string row_name(const Evaluation& evaluation, size_t model) {
  return model == 0 ? "teacher" : evaluation.models[model].name;
}

std::vector<std::string> protocol_lines(const Evaluation& evaluation) {
  const EvaluatedModel& teacher = evaluation.models.front();
  std::vector<std::string> lines{fmt::format("Teacher: {} ({}). The models' activations are {}.", teacher.name,
                                             teacher.format, activations_name(evaluation.activations))};
  if (!evaluation.all_text) return lines;
  lines.push_back(
      fmt::format("Windows of {} tokens, scored at positions {} to {}; +- is the standard error over windows.",
                  evaluation.context, evaluation.context / 2, evaluation.context - 2));
  lines.push_back(fmt::format("KL is KL(teacher || model) in nats, over all {} tokens of the vocabulary.",
                              format_count(evaluation.vocabulary)));
  return lines;
}

ReportSection text_section(const Evaluation& evaluation, const TextResult& text, const std::string& name) {
  ReportSection section{fmt::format("{}: {} scored tokens in {} window{}, SHA-256 of the tokens {:.12}", name,
                                    format_count(text.scored_tokens), format_count(text.windows),
                                    text.windows == 1 ? "" : "s", text.token_hash),
                        {{"model", "size", "bits", "KL mean", "median", "p99", "top-1 %", "perplexity"}}};
  for (size_t m = 0; m < text.scores.size(); ++m) {
    const TextScores& scores = text.scores[m];
    const auto against_teacher = [m](const std::string& figure) { return m == 0 ? std::string() : figure; };
    section.table.push_back(
        {row_name(evaluation, m), format_size(evaluation.models[m].bytes),
         fmt::format("{:.2f}", evaluation.models[m].bits_per_weight()), against_teacher(with_error(scores.kl, 5)),
         against_teacher(fmt::format("{:.5f}", scores.kl_median)),
         against_teacher(fmt::format("{:.4f}", scores.kl_p99)),
         against_teacher(with_error(scores.top1_agreement, 2, 100)), with_error(scores.perplexity, 3)});
  }
  return section;
}

// A row for each kind, in place of a table for each.
ReportSection kinds_section(const Evaluation& evaluation) {
  ReportSection section{"Mean KL by kind of text", {{"kind", "tokens"}}};
  for (size_t m = 1; m < evaluation.models.size(); ++m) section.table[0].push_back(evaluation.models[m].name);
  for (const TextResult& text : evaluation.files) {
    if (!text.shipped) continue;
    section.table.push_back({text.name, format_count(text.scored_tokens)});
    for (size_t m = 1; m < text.scores.size(); ++m)
      section.table.back().push_back(fmt::format("{:.4f}", text.scores[m].kl.mean));
  }
  return section;
}

ReportSection comparison_section(const Evaluation& evaluation, size_t baseline) {
  const std::vector<TextScores>& scores = evaluation.all_text->scores;
  ReportSection section{
      fmt::format("Differences from \"{}\", window by window (paired t test, significant below p = {})",
                  evaluation.models[baseline].name, kSignificanceLevel),
      {{"model", "KL difference", "KL ratio", "p", "verdict"}}};
  for (size_t m = 1; m < scores.size(); ++m) {
    if (m == baseline) continue;
    const PairedDifference difference = paired_difference(scores[baseline], scores[m]);
    const bool tested = !std::isnan(difference.p_value);
    std::string verdict = tested ? "not significant" : "needs two windows";
    if (difference.significant()) verdict = difference.kl.mean < 0 ? "significantly closer" : "significantly further";
    const double kl = scores[baseline].kl.mean;
    const std::string p = difference.p_value < 1e-4 ? "< 0.0001" : fmt::format("{:.4f}", difference.p_value);
    section.table.push_back({evaluation.models[m].name, with_error(difference.kl, 5),
                             kl > 0 ? fmt::format("{:.3f}", scores[m].kl.mean / kl) : "-", tested ? p : "-", verdict});
  }
  return section;
}

ReportSection task_section(const Evaluation& evaluation, const TaskResult& task) {
  ReportSection section{
      fmt::format("{}: {} items; flips are answers changed (gained, lost) against the teacher's, with McNemar's p",
                  task.name, format_count(task.items)),
      {{"model", "accuracy %", "flips", "p", "per character %", "flips", "p"}}};
  for (size_t m = 0; m < task.scores.size(); ++m) {
    std::vector<std::string> row{row_name(evaluation, m)};
    for (const Accuracy& accuracy : {task.scores[m].plain, task.scores[m].normalized}) {
      row.push_back(with_error(accuracy.right, 2, 100));
      row.push_back(m == 0 ? "" : fmt::format("{} (+{}, -{})", accuracy.changed, accuracy.gained, accuracy.lost));
      row.push_back(m == 0 ? "" : fmt::format("{:.3f}", accuracy.p_value));
    }
    section.table.push_back(std::move(row));
  }
  return section;
}

std::vector<ReportSection> report_sections(const Evaluation& evaluation, size_t baseline = 1) {
  std::vector<ReportSection> sections;
  for (const TextResult& text : evaluation.files) {
    if (!text.shipped) sections.push_back(text_section(evaluation, text, text.name));
  }
  if (evaluation.all_text) {
    if (evaluation.files.size() > 1 || evaluation.has_shipped_text()) {
      sections.push_back(text_section(evaluation, *evaluation.all_text,
                                      sections.empty() ? text_description(evaluation) : "All files"));
    }
    if (evaluation.has_shipped_text()) sections.push_back(kinds_section(evaluation));
    if (evaluation.models.size() > 2) sections.push_back(comparison_section(evaluation, baseline));
  }
  for (const TaskResult& task : evaluation.tasks) sections.push_back(task_section(evaluation, task));
  return sections;
}

}  // namespace

std::string text_description(const Evaluation& evaluation) {
  std::string names = evaluation.has_shipped_text()
                          ? fmt::format("bitsmith's evaluation text, version {}", kEvaluationTextVersion)
                          : "";
  for (const TextResult& text : evaluation.files) {
    if (!text.shipped) names += (names.empty() ? "" : ", ") + text.name;
  }
  return names;
}

std::string evaluation_text(const Evaluation& evaluation) {
  std::string text;
  for (const std::string& line : protocol_lines(evaluation)) text += printable(line) + "\n";
  for (const auto& [caption, table] : report_sections(evaluation))
    text += "\n" + printable(caption) + "\n" + format_table(table);
  return text;
}

std::string evaluation_markdown(const Evaluation& evaluation, size_t own) {
  std::string text;
  for (const std::string& line : protocol_lines(evaluation)) text += escape_markdown(line) + "\n";
  for (const auto& [caption, table] : report_sections(evaluation, own)) {
    text += "\n" + escape_markdown(caption) + "\n\n" + markdown_table(table);
  }
  for (size_t place = 0; (place = text.find(" +- ", place)) != std::string::npos;) text.replace(place, 4, " ± ");
  return text;
}

}  // namespace bitsmith
