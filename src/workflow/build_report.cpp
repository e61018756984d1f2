#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/markup.h"
#include "base/units.h"
#include "eval/evaluation_report.h"
#include "workflow/build_job.h"
#include "workflow/source.h"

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

std::string upload_command(const BuildResult& result, const BuiltModel& build) {
  std::string name = repository_for(build.path);
  const auto repository = [](const BuiltModel& other) { return repository_for(other.path); };
  if (std::ranges::count(result.builds, name, repository) > 1) name = repository_for(name + "-" + build.target);
  const std::string words[] = {"hf", "upload", build.repo.value_or(name),
                               build.path.starts_with('-') ? "./" + build.path : build.path, "."};
  return shell_command(words);
}

}  // namespace

Json build_json(const BuildResult& result) {
  const Json evaluation = result.evaluation ? evaluation_json(*result.evaluation) : Json();
  Json json;
  for (const BuiltModel& build : result.builds) {
    Json& entry = json["builds"].emplace_back();
    entry["path"] = build.path;
    entry["target"] = build.target;
    if (build.repo) entry["repo"] = *build.repo;
    entry["budget_bytes"] = build.budget_bytes;
    entry["bytes"] = build.budget_bytes;
    if (result.vision_bytes > 0) entry["vision"]["bytes"] = result.vision_bytes;
    if (!result.evaluation) continue;
    entry.update(evaluation["models"][build.scores - 1]);
    entry.update(report_json(build.report));
    entry["plain"] = evaluation["models"][build.plain_scores - 1];
    entry["upload"] = upload_command(result, build);
  }
  json["needs"] = needs_json(result.needs);
  json["notes"] = result.notes;
  if (!result.evaluation) return json;
  const Json& models = evaluation["models"];
  json["compared"] = Json::array();
  for (size_t m = models.size() - result.compared; m < models.size(); ++m) json["compared"].push_back(models[m]);
  json["evaluation"] = evaluation;
  return json;
}

std::string build_text(const BuildResult& result) {
  std::string text;
  for (const BuiltModel& build : result.builds) {
    const std::string name = printable(build.path.empty() ? build.target : build.path);
    text += result.evaluation ? fmt::format("{}\n{}\n", name, format_report(build.report))
                              : fmt::format("{}: at most {} ({} bytes)\n", name, format_size(build.budget_bytes),
                                            format_count(build.budget_bytes));
  }
  if (!result.evaluation) {
    text += "\n" + format_needs(result.needs);
    for (const std::string& line : result.notes) text += fmt::format("note: {}\n", printable(line));
    return text;
  }
  text += evaluation_text(*result.evaluation) + "\nTo publish:\n";
  for (const BuiltModel& build : result.builds) text += upload_command(result, build) + "\n";
  return text;
}

}  // namespace bitsmith
