#include "job/job.h"

#include <algorithm>

#include "base/isa.h"
#include "base/log.h"
#include "base/sha256.h"
#include "base/system.h"
#include "corpus/text_file.h"
#include "job/option_rules.h"
#include "model/mtp_weights.h"
#include "store/checksum.h"
#include "store/result_cache.h"
#include "store/shared_state.h"

namespace bitsmith {

namespace {

// The sizes of a ladder share one, whatever their number: "{}/model" gives "{}-model".
fs::path work_place(const Job& job) {
  const Options& options = job.options;
  if (job.rank_folder) return job.rank_folder->path();
  if (options.dry_run || options.is(cmd::kEval)) return {};
  std::string place = *options.output;
  if (const size_t first = place.find("{}"); options.is(cmd::kBuild) && first != std::string::npos) {
    place.erase(place.find_last_not_of('/') + 1);
    std::ranges::replace(std::span(place).subspan(first), '/', '-');
  }
  if (!place.empty()) return place;
  // A plan that is only printed can be resumed too.
  const fs::path cache = job.cache_folder();
  return cache.empty()
             ? cache
             : cache / ("plan-" + Sha256().add(resolve_path(*options.source).string()).finish().substr(0, 16));
}

OutputFolders output_folders(const Job& job) {
  OutputFolders folders{.overwrite = static_cast<bool>(job.options.overwrite)};
  for (const Option* option : job.options.all()) {
    if (option->traits.changes != changes::kNothing) folders.command += dump_json(option->words());
  }
  if (job.options.is(cmd::kConvert)) folders.advice = "remove it, or choose another --mlx-path";
  for (const Output& output : job.outputs) {
    if (job.options.is(cmd::kPlan) || output.path.empty() || !job.team().leads()) continue;
    folders.paths.emplace_back(output.path);
    if (job.options.keep_mtp) folders.paths.push_back(mtp_folder_of(output.path));
  }
  return folders;
}

// Ranks on one machine divide it among them.
int64_t default_memory_limit(Team& team) {
  return total_memory_bytes() / 4 * 3 / std::ranges::count(team.gather(host_name()), host_name());
}

void add_inputs(Job& job) {
  for (const Option* option : job.options.all()) {
    if (option->traits.reads == Reads::kModel && *option) job.inputs.add_model(option->words().front());
    for (const std::string& path : option->files()) {
      job.inputs.add_file(path);
      // Pipes can be read only once.
      if (job.options.dry_run || job.options.is(cmd::kEval) || !fs::is_regular_file(path)) continue;
      // A file that is not text is refused at its first bytes, and not after gigabytes of hashing.
      TextFile(path).peek();
      job.file_hashes[path] = {{"bytes", fs::file_size(path)}, {"sha256", file_sha256(path)}};
    }
  }
  if (job.options.recipe) job.inputs.add_file(*job.options.recipe);
  if (job.team().leads()) check_cards(job);
  for (const std::string& model : *job.options.models) add_scored_model(job.inputs, model);
}

}  // namespace

Job::Job(Options& given, Backend& device)
    : options(given),
      backend(device),
      memory_limit(options.max_memory.number().value_or(default_memory_limit(team()))),
      most_threads(std::ranges::max(team().gather(backend.pool().size()))),
      effort(*std::ranges::find(kBuildEfforts, *options.effort, &BuildEffort::name)) {
  apply_option_rules(*this);
  add_inputs(*this);
  check_result_files(*this);
  if (!options.dry_run && (!options.no_cache || team().size() > 1)) RankFolder::remove_abandoned();
  if (!team().leads() && !options.dry_run && !options.is(cmd::kEval)) rank_folder.emplace();
  try {
    work.emplace(work_place(*this), output_folders(*this), inputs, backend.pool());
  } catch (const Error&) {
    // A plan that is only printed can do without the cache, and beside another of the same source.
    if (!options.is(cmd::kPlan) || options.output) throw;
    work.emplace(fs::path(), OutputFolders(), inputs, backend.pool());
  }
}

int64_t Job::folder_bytes(int64_t tensor_bytes) const {
  // Headers, the index, the config, the recipe and what a rerun needs all name each tensor.
  constexpr int64_t kSmallFiles = 250'000, kPerTensor = 2000;
  int64_t bytes = tensor_bytes + kSmallFiles + kPerTensor * std::ssize(files().tensors());
  for (const std::string& name : names_made_from(files().folder(), true)) {
    std::error_code absent;
    if (const auto size = fs::file_size(files().folder() / name, absent); !absent) bytes += static_cast<int64_t>(size);
  }
  return bytes;
}

std::string Job::sha256_of(const std::string& file) const {
  return file_hashes.contains(file) ? file_hashes[file]["sha256"].get<std::string>() : file_sha256(file);
}

Json Job::key(Changes what, const Json& more) const {
  // Without a pass through the model, no GPU is looked for.
  Json parts = {source_key, runs_model() ? backend.name() : isa_name(active_isa()), more};
  for (const Option* option : options.all()) {
    if ((option->traits.changes & what) == 0) continue;
    for (const std::string& word : option->words()) {
      Json& part = parts.emplace_back(Json::array({option->flag(), word}));
      if (option->traits.reads == Reads::kFile && word != option->traits.builtin && fs::is_regular_file(word))
        part[1] = sha256_of(word);
      // Models count by what fetch() makes of them.
      if (option->traits.reads == Reads::kModel) part[1] = nullptr;
    }
  }
  return parts;
}

fs::path Job::cache_folder() const { return options.no_cache ? fs::path() : default_cache_folder(); }

StepFolder Job::shared_step(const std::string& name, const Json& step_key) {
  StepFolder folder = work->step(name, step_key);
  broadcast_step(team(), folder);
  return folder;
}

Json Job::remember(const std::string& step, const Json& step_key, bool together,
                   FunctionRef<Json(const StepFolder&)> compute) {
  const StepFolder folder = work->step(step, step_key);
  const ResultCache cache(team().leads() ? cache_folder() : fs::path());
  // The step's key names only the first rank's device, so that it resumes without the others.
  const std::string cache_key = step + dump_json(step_key) + needs.device;
  Json result = member_or_null(member_or_null(StepFolder::read_record(folder.path()), "state"), "result");
  const std::optional<std::string> cached = result.is_null() ? cache.load_bytes(cache_key) : std::nullopt;
  if (cached) result = parse_json(*cached, cache_folder().string());
  if (from_first_rank(team(), !result.is_null()) == true) {
    note("Using the saved {} from {}", step, (cached ? cache_folder() : work->path()).string());
    ++remembered;
  } else if (together) {
    broadcast_step(team(), folder);
    result = compute(folder);
  } else if (team().leads()) {
    team().apart([&] { result = compute(folder); });
  }
  result = from_first_rank(team(), result);
  inputs.check_unchanged();
  folder.save({{"result", result}});
  // What was needed only to resume goes.
  folder.load();
  if (!cached) cache.save_bytes(cache_key, dump_json(result));
  return_freed_memory();
  return result;
}

}  // namespace bitsmith
