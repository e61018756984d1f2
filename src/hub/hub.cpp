#include "hub/hub.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <random>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/scalar.h"
#include "hub/download.h"

namespace bitsmith {

namespace {

constexpr std::string_view kHubIndexName = "model.safetensors.index.json";
constexpr int64_t kMaxRemoteHeaderBytes = 100'000'000;

bool is_model_folder(const std::string& text) {
  std::error_code error;
  const fs::file_status status = fs::status(text, error);
  if (fs::is_directory(status)) return true;
  if (fs::exists(status)) fail(ErrorKind::kInput, "{} is a file; give the model's folder, with its config.json", text);
  if (!is_repository_name(text)) {
    fail(ErrorKind::kInput, "cannot open the folder '{}': {}; give a model's folder or a hub name such as ORG/NAME",
         text, error.message());
  }
  return false;
}

// A revision names a file under refs/.
void check_revision(const std::string& revision) {
  if (revision.empty() || revision[0] == '/' || revision.find("..") != std::string::npos) {
    fail(ErrorKind::kUsage, "'{}' is not a revision; give a branch, a tag or a commit", revision);
  }
}

bool is_weight_file(const RemoteFile& file) { return file.name.ends_with(".safetensors"); }

// What describes a model: its config, tokenizer, template and licence. Never code.
bool is_description(const RemoteFile& file) {
  const std::string& name = file.name;
  return file.size <= kMaxJsonFileBytes &&
         (name.ends_with(".json") || name.ends_with(".jinja") || name.starts_with("LICENSE") || name == "README.md" ||
          name == "NOTICE" || name == "merges.txt" || name == "tokenizer.model");
}

template <class Predicate>
std::vector<RemoteFile> files_where(std::vector<RemoteFile> files, const Predicate& wanted) {
  std::erase_if(files, [&](const RemoteFile& file) { return !wanted(file); });
  return files;
}

// Repositories often hold a second copy of the weights, for another runtime.
std::vector<RemoteFile> choose_weights(const Repository& repository, const fs::path& snapshot) {
  std::set<std::string> indexed;
  if (fs::exists(snapshot / kHubIndexName)) {
    const SortedJson index = read_sorted_json(snapshot / kHubIndexName);
    if (index.contains("weight_map")) {
      for (const SortedJson& shard : index["weight_map"]) {
        if (shard.is_string()) indexed.insert(shard.get<std::string>());
      }
    }
  }
  const std::vector<RemoteFile> all = files_where(repository.files, is_weight_file);
  std::vector<RemoteFile> chosen =
      files_where(all, [&](const RemoteFile& file) { return indexed.contains(file.name); });
  if (chosen.empty()) chosen = files_where(all, [](const RemoteFile& file) { return file.name.starts_with("model"); });
  return chosen.empty() ? all : chosen;
}

// A model whose description is in the cache.
struct HubModel {
  HubSettings settings;
  fs::path snapshot;
  std::optional<Repository> repository;  // absent if the cache had to answer alone
  std::vector<RemoteFile> weights;
};

HubModel fetch_description(const std::string& name, const std::string& revision) {
  check_revision(revision);
  HubModel model{read_hub_settings()};
  const ModelCache cache(model.settings.cache, name);
  const std::optional<fs::path> cached = cache.find_snapshot(revision);
  if (cached) model.snapshot = *cached;
  if (model.settings.offline) {
    if (cached) return model;
    fail(ErrorKind::kNetwork, "{} is neither a folder nor in the cache {}; unset HF_HUB_OFFLINE to download it", name,
         model.settings.cache.string());
  }
  try {
    HubConnection connection(model.settings);
    model.repository = look_up_repository(connection, model.settings, name, revision);
  } catch (const Error& error) {
    if (!cached || error.kind() != ErrorKind::kNetwork) throw;
    warn("using the cached copy of {}, since the hub did not say whether there is a newer one", name);
    return model;
  }

  const std::vector<RemoteFile>& files = model.repository->files;
  if (std::ranges::find(files, "config.json", &RemoteFile::name) == files.end() ||
      std::ranges::none_of(files, is_weight_file)) {
    fail(ErrorKind::kInput, "{} lacks config.json or .safetensors weights; choose a repository in that format", name);
  }
  model.snapshot = cache.snapshot(model.repository->commit);
  download_files(model.settings, *model.repository, files_where(files, is_description));
  model.weights = choose_weights(*model.repository, model.snapshot);
  return model;
}

void write_sparse_shard(HubConnection& connection, const HubModel& model, const RemoteFile& file,
                        const fs::path& path) {
  std::string head;
  const auto read_up_to = [&](int64_t end) {
    read_remote_file(connection, model.settings, *model.repository, file, {std::ssize(head), std::min(end, file.size)},
                     [&](std::string_view data) { head += data; });
  };
  read_up_to(8);
  // A length that makes no sense is left for the safetensors reader to report.
  if (head.size() == 8 && load_unaligned<uint64_t>(head.data()) <= kMaxRemoteHeaderBytes) {
    read_up_to(8 + load_unaligned<int64_t>(head.data()));
  }
  const File shard(path, File::Open::kCreate);
  shard.write_at(0, head.data(), std::ssize(head));
  shard.resize(file.size);
}

void fill_with_headers(const HubModel& model, const fs::path& folder) {
  const Repository& repository = *model.repository;
  const ModelCache cache(model.settings.cache, repository.name);
  HubConnection connection(model.settings);
  for (const auto& files : {files_where(repository.files, is_description), model.weights}) {
    for (const RemoteFile& file : files) {
      if (const auto copy = cache.find_file(repository.commit, file)) {
        fs::create_symlink(fs::absolute(*copy), folder / file.name);
      } else {
        write_sparse_shard(connection, model, file, folder / file.name);
      }
    }
  }
}

}  // namespace

fs::path resolve_model(const std::string& name_or_folder, const HubOptions& options) {
  if (is_model_folder(name_or_folder)) return name_or_folder;
  const HubModel model = fetch_description(name_or_folder, options.revision);
  if (model.repository) {
    download_files(model.settings, *model.repository, model.weights);
    // Last, so that a run without the hub never finds half a model.
    ModelCache(model.settings.cache, name_or_folder).record_revision(options.revision, model.repository->commit);
  }
  return model.snapshot;
}

ModelHeaders::ModelHeaders(const std::string& name_or_folder, const HubOptions& options) : folder_(name_or_folder) {
  if (is_model_folder(name_or_folder)) return;
  const HubModel model = fetch_description(name_or_folder, options.revision);
  folder_ = model.snapshot;
  if (!model.repository) return;

  const ModelCache cache(model.settings.cache, name_or_folder);
  for (const RemoteFile& file : model.weights) download_bytes_ += cache.missing_bytes(model.repository->commit, file);
  do {
    folder_ = fs::temp_directory_path() / fmt::format("bitsmith-headers-{:08x}", std::random_device()());
  } while (!fs::create_directory(folder_));
  try {
    fill_with_headers(model, folder_);
  } catch (...) {
    fs::remove_all(folder_);
    throw;
  }
  temporary_ = true;
}

ModelHeaders::~ModelHeaders() {
  std::error_code ignored;
  if (temporary_) fs::remove_all(folder_, ignored);
}

}  // namespace bitsmith
