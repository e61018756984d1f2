#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "base/units.h"
#include "base/utf8.h"
#include "chart/kl_chart.h"
#include "eval/evaluation_report.h"

namespace bitsmith {

namespace {

std::string without_numbers(std::string name) {
  std::erase_if(name, [](char c) { return (c >= '0' && c <= '9') || c == '.'; });
  return name;
}

// What the names start with, up to the number in which they differ: "rtn" for rtn-3bit and rtn-4bit.
std::string shared_start(const std::vector<KlPoint*>& points) {
  std::string start = points.front()->label;
  for (const KlPoint* point : points) start.erase(std::ranges::mismatch(start, point->label).in1, start.end());
  start.erase(start.find_last_not_of("0123456789.") + 1);
  start.erase(start.find_last_not_of("-_ /") + 1);
  return start.empty() ? without_numbers(points.front()->label) : start;
}

// Short labels where they tell the models apart, and a series for names that differ only in their numbers.
void name_points(std::span<KlPoint> points, std::span<const EvaluatedModel> models) {
  std::map<std::string, int> uses;
  for (const EvaluatedModel& model : models) ++uses[published_name(model.name)];
  std::map<std::string, std::vector<KlPoint*>> alike;
  for (size_t p = 0; p < points.size(); ++p) {
    KlPoint& point = points[p];
    if (const std::string name = published_name(point.label); uses[name] == 1) point.label = name;
    if (models[p].format.starts_with("GGUF")) {
      point.series = "GGUF";
      if (point.label.ends_with(".gguf")) point.label.erase(point.label.rfind('.'));
    } else {
      alike[without_numbers(point.label)].push_back(&point);
    }
  }
  std::map<std::string, int> starts;
  for (const auto& [pattern, members] : alike) {
    if (members.size() < 2) continue;
    const std::string start = shared_start(members), series = starts[start]++ == 0 ? start : pattern;
    for (KlPoint* point : members) point->series = series;
  }
}

}  // namespace

std::string published_name(const std::string& name) {
  std::error_code absent;
  if (!fs::exists(name, absent) && !fs::path(name).is_absolute()) return name;
  const fs::path path = fs::absolute(name).lexically_normal();
  return repair_utf8((path.has_filename() ? path : path.parent_path()).filename().string());
}

std::string evaluation_chart(const Evaluation& evaluation, std::span<const std::string> series) {
  const TextResult& text = evaluation.all_text.value();
  std::vector<KlPoint> points;
  for (size_t m = 1; m < evaluation.models.size(); ++m) {
    const EvaluatedModel& model = evaluation.models[m];
    const Estimate& kl = text.scores[m].kl;
    points.push_back({model.name, series.empty() ? "" : series[m - 1], model.bytes, kl.mean, kl.standard_error,
                      fmt::format("{}: {}, KL {:.3g}", model.name, format_size(model.bytes), kl.mean)});
  }
  if (series.empty()) name_points(points, std::span(evaluation.models).subspan(1));
  std::vector<std::string> files;
  for (const TextResult& file : evaluation.files) files.push_back(published_name(file.name));
  const std::string& teacher = evaluation.models.front().name;
  return kl_chart(points, fmt::format("KL against size: {}", series.empty() ? published_name(teacher) : teacher),
                  fmt::format("{} scored tokens of {}. Bars are one standard error.", format_count(text.scored_tokens),
                              files.size() > 3 ? fmt::format("{} files", files.size())
                                               : fmt::format("{}", fmt::join(files, ", "))));
}

}  // namespace bitsmith
