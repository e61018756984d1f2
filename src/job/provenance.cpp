#include "job/provenance.h"

#include <algorithm>

#include "adapter/lora.h"
#include "base/error.h"
#include "base/log.h"
#include "base/utf8.h"
#include "base/version.h"
#include "checkpoint/side_files.h"
#include "eval/evaluation_report.h"
#include "job/advance_notes.h"
#include "plan/plan_report.h"
#include "store/checksum.h"

namespace bitsmith {

namespace {

constexpr const char* kCalibrationFilesKey = "calibration_files";
constexpr int64_t kCardContext = 4096;

std::string published_path(const std::string& path, std::span<const std::string> others) {
  const auto spelled = [](const std::string& name) {
    const fs::path whole = fs::absolute(name).lexically_normal();
    return (whole.has_filename() ? whole : whole.parent_path()).generic_string();
  };
  const std::string whole = spelled(path);
  size_t start = whole.rfind('/');
  for (const std::string& name : others) {
    const std::string other = name.empty() ? whole : spelled(name);
    while (other != whole && start > 0 && other.ends_with(whole.substr(start))) start = whole.rfind('/', start - 1);
  }
  return repair_utf8(whole.substr(start + 1));
}

// A command that makes the same files again.
Words command_words(const Job& job, const Output& output) {
  const Options& options = job.options;
  Words words = {"bitsmith", std::string(command_name(options.command()))};
  if (options.is(cmd::kConvert)) words.emplace_back(options.source.flag());
  words.insert(words.end(), {job.source->published_name(),
                             std::string(options.output.names.substr(0, options.output.names.find(','))), "OUT"});
  if (const std::optional<HubSnapshot> hub = job.source->hub_origin())
    words.insert(words.end(), {"--revision", hub->commit});

  // A recipe file is not published, but bitsmith.json is, and holds it with the overrides.
  const bool has_recipe_file = options.recipe && fs::is_regular_file(*options.recipe);
  for (const Option* option : options.all()) {
    if (!*option || (option->traits.changes & ~changes::kScores) == 0 ||
        (has_recipe_file && option == &options.overrides))
      continue;

    Words values = option->kind == Option::Kind::kSwitch ? Words() : option->words();
    if (has_recipe_file && option == &options.recipe) values = {std::string(kProvenanceName)};
    if (option == &options.repo) values = {output.repo};
    if (option == &options.target_size || option == &options.target_bpw) values = {output.target};
    if (option == &options.target_size && !options.is(cmd::kBuild))
      values = {std::to_string(output.limits.bytes.value())};
    if (!option->traits.one_value_each) words.emplace_back(option->flag());
    for (const std::string& value : values) {
      if (option->traits.one_value_each) words.emplace_back(option->flag());
      words.push_back(option->traits.reads == Reads::kNothing || value == option->traits.builtin
                          ? value
                          : published_input(options, value));
    }
  }
  return words;
}

// What the source's makers advise, unless that is greedy decoding.
Json sampling_advice_of(const fs::path& source) {
  const Json config = read_object_if_present(source / "generation_config.json");
  Json advice;
  for (const char* key : {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty"}) {
    if (member_or_null(config, key).is_number() && member_or_null(config, "do_sample") != false)
      advice[key] = config[key];
  }
  return advice;
}

// The name, size and SHA-256 of each, under a key such as "text_files". Pipes are left out.
void add_input_files(const Job& job, Json& record) {
  for (const Option* option : job.options.all()) {
    if (option->files().empty()) continue;
    Json& files = record[option->keyword() + "_files"] = Json::array();
    for (const std::string& path : option->files()) {
      if (job.file_hashes.contains(path))
        files.emplace_back(Json{{"name", published_input(job.options, path)}}).update(job.file_hashes[path]);
    }
  }
}

}  // namespace

Json read_provenance(const fs::path& folder) {
  std::error_code absent;
  if (!fs::is_regular_file(folder / kProvenanceName, absent)) return Json::object();
  try {
    if (Json json = read_json(folder / kProvenanceName); json.is_object()) return json;
  } catch (const Error& error) {
    warn("{}", error.what());
  }
  return Json::object();
}

int64_t running_memory(const ModelFiles& source, int64_t bytes) {
  constexpr int64_t kPromptRows = 2048;
  const MemoryModel model(source);
  return bytes + model.state(kCardContext) + model.scratch(kPromptRows, 0);
}

std::string public_model_name(const std::string& model) {
  const std::optional<HubSnapshot> snapshot = fs::is_directory(model) ? hub_snapshot(model) : std::nullopt;
  return snapshot ? snapshot->name : published_name(model);
}

std::string published_input(const Options& options, const std::string& path) {
  const bool is_model = !fs::exists(path) || fs::is_directory(path);
  if (is_model && path != *options.adapter && (!fs::exists(path) || hub_snapshot(path))) return public_model_name(path);
  Words others;
  for (const Option* option : options.all()) {
    if (option->traits.reads == (is_model ? Reads::kModel : Reads::kFile))
      others.insert(others.end(), option->words().begin(), option->words().end());
  }
  const std::string name = published_path(path, others);
  return name == kShippedText ? "./" + name : name;
}

Json provenance_record(const Job& job, const Output& output) {
  constexpr int kProvenanceVersion = 1;
  const Options& options = job.options;
  Json record = {{"version", kProvenanceVersion}, {"bitsmith", version()}, {"source", job.source->published_name()}};
  if (const std::optional<HubSnapshot> hub = job.source->hub_origin()) record["source_revision"] = hub->commit;
  if (options.adapter) {
    record["adapter"] = {{"name", published_input(options, *options.adapter)},
                         {"sha256", file_sha256(Lora(*options.adapter).weights_path())}};
  }
  if (options.repo) record["repo"] = output.repo;
  if (options.base_model) record["base_model"] = *options.base_model;
  record["command"] = command_words(job, output);
  if (job.runs_model()) record["device"] = job.needs.device;
  add_input_files(job, record);
  if (job.calibrates && job.writer && !options.calibration) {
    record["calibration_writer"] = job.text_model;
  } else if (job.calibrates && options.calibration.files() != *options.calibration) {
    record["calibration_builtin"] = true;
  }
  if (output.plan) record["plan"] = plan_summary_json(*output.plan);
  record["recipe"] = recipe_json(output.plan ? output.plan->recipe : job.recipe);
  if (job.calibrates) record["calibration"] = output.calibration;
  record["running_memory"] = {{"context", kCardContext}, {"bytes", running_memory(job.files(), output.report.bytes)}};
  if (const Json advice = sampling_advice_of(job.files().folder()); !advice.is_null()) record["sampling"] = advice;
  if (job.files().config().only_in_mlx_vlm) record["only_in_mlx_vlm"] = true;
  const LoaderFindings findings = findings_for_build(job, output.blueprint);
  for (const auto* lines : {&findings.problems, &findings.notes}) {
    for (const std::string& line : *lines) record["loaders"].push_back(line);
  }
  record["report"] = report_json(output.report);
  for (const char* of_the_folder : {"problems", "notes"}) record["report"].erase(of_the_folder);

  return record;
}

bool was_calibrated_on(const Json& provenance, const std::string& file) {
  const auto is_file = [&](const Json& entry) {
    return member_or_null(entry, "bytes") == fs::file_size(file) &&
           member_or_null(entry, "sha256") == file_sha256(file);
  };
  return fs::is_regular_file(file) && std::ranges::any_of(member_or_null(provenance, kCalibrationFilesKey), is_file);
}

}  // namespace bitsmith
