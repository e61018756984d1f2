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
#include "format/gguf_set.h"
#include "format/shard_set.h"
#include "format/side_file_names.h"
#include "format/torch_file.h"
#include "hub/download.h"

namespace bitsmith {

namespace {

constexpr int64_t kMaxRemoteHeaderBytes = 100'000'000;

bool is_model_folder(const std::string& text) {
  std::error_code error;
  const fs::file_status status = fs::status(text, error);
  if (fs::is_directory(status)) return true;
  if (fs::exists(status) && is_gguf_path(text)) {
    fail(ErrorKind::kInput,
         "{} is a GGUF file, which is read only as a MODEL of `bitsmith eval`; use the model's source", text);
  }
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

bool is_torch_file(const RemoteFile& file) { return is_torch_weights_name(file.name); }

// What describes a model: its config, tokenizer, template and licence. Never code.
bool is_description(const RemoteFile& file) {
  const std::string& name = file.name;
  return file.size <= kMaxJsonFileBytes &&
         (is_text_side_file(name) || name.ends_with(".json") || name.ends_with(".jinja") || name == "README.md");
}

template <class Predicate>
std::vector<RemoteFile> files_where(std::vector<RemoteFile> files, const Predicate& wanted) {
  std::erase_if(files, [&](const RemoteFile& file) { return !wanted(file); });
  return files;
}

std::set<std::string> indexed_shards(const fs::path& path) {
  std::set<std::string> indexed;
  if (!fs::exists(path)) return indexed;
  const SortedJson index = read_sorted_json(path);
  if (!index.contains("weight_map")) return indexed;
  for (const SortedJson& shard : index["weight_map"]) {
    if (shard.is_string()) indexed.insert(shard.get<std::string>());
  }
  return indexed;
}

// Other programs fill the cache too, and may have taken only some of the files.
bool holds_whole_model(const fs::path& snapshot) {
  const auto holds_all = [&](std::string_view index, bool (*is_shard)(const RemoteFile&)) {
    std::set<std::string> missing = indexed_shards(snapshot / index);
    size_t shards = 0, indexed = 0;
    for (const fs::directory_entry& entry : fs::directory_iterator(snapshot)) {
      if (!is_shard({entry.path().filename().string()}) || !entry.exists()) continue;
      ++shards;
      indexed += missing.erase(entry.path().filename().string());
    }
    // An index that names none of the shards is stale.
    return shards > 0 && (missing.empty() || indexed == 0);
  };
  if (!fs::exists(snapshot / "config.json")) return false;
  return holds_all(kShardIndexName, is_weight_file) ||
         (!fs::exists(snapshot / kShardIndexName) && holds_all(kTorchIndexName, is_torch_file));
}

// Repositories often hold a second copy of the weights, for another runtime.
std::vector<RemoteFile> choose_weights(const Repository& repository, const fs::path& snapshot) {
  const std::set<std::string> indexed = indexed_shards(snapshot / kShardIndexName);
  const std::vector<RemoteFile> all = files_where(repository.files, is_weight_file);
  std::vector<RemoteFile> chosen =
      files_where(all, [&](const RemoteFile& file) { return indexed.contains(file.name); });
  if (chosen.empty()) chosen = files_where(all, [](const RemoteFile& file) { return file.name.starts_with("model"); });
  if (chosen.empty()) chosen = files_where(repository.files, is_torch_file);
  return chosen.empty() ? all : chosen;
}

void check_is_model(const Repository& repository) {
  const std::vector<RemoteFile>& files = repository.files;
  const auto has = [&](const char* name) { return std::ranges::count(files, name, &RemoteFile::name) > 0; };
  const auto is_base_weight = [](const RemoteFile& file) {
    return is_torch_file(file) || (is_weight_file(file) && file.name.find("adapter") == std::string::npos);
  };
  if (has("config.json") && std::ranges::any_of(files, is_base_weight)) return;
  if (has("adapter_config.json") || has("adapter_model.safetensors") || has("adapters.safetensors")) {
    fail(ErrorKind::kInput,
         "{} is an adapter (LoRA), not a whole model; download it, and give its base model as the source and the "
         "adapter's folder as --adapter",
         repository.name);
  }
  fail(ErrorKind::kInput,
       "{} lacks config.json, or weights as .safetensors or pytorch_model.bin; choose a repository in those formats",
       repository.name);
}

enum class Need { kTokenizer, kHeaders, kWeights };

// A model whose description is in the cache.
struct HubModel {
  HubSettings settings;
  fs::path snapshot;
  std::optional<Repository> repository;  // absent if the cache had to answer alone
  std::vector<RemoteFile> weights;
};

void download_model(HubModel& model, const ModelCache& cache, const std::string& revision, Need need) {
  const Repository& repository = *model.repository;
  if (need != Need::kTokenizer) check_is_model(repository);
  model.snapshot = cache.snapshot(repository.commit);
  download_files(model.settings, repository, files_where(repository.files, is_description));
  model.weights = choose_weights(repository, model.snapshot);
  if (need == Need::kWeights) download_files(model.settings, repository, model.weights);
  // Last, and never from a whole model to a part of one, since a run without the hub follows the record.
  const std::optional<fs::path> earlier = cache.find_snapshot(revision);
  if (need == Need::kWeights || (need == Need::kTokenizer && !(earlier && holds_whole_model(*earlier)))) {
    cache.record_revision(revision, repository.commit);
  }
}

HubModel fetch_model(const std::string& name, const std::string& revision, Need need) {
  check_revision(revision);
  HubModel model{read_hub_settings()};
  const ModelCache cache(model.settings, name);
  std::optional<fs::path> cached = cache.find_snapshot(revision);
  const auto has = [&](const char* file) { return fs::exists(*cached / file); };
  if (cached &&
      !(need == Need::kTokenizer ? has("tokenizer.json") || has("tokenizer.model") : holds_whole_model(*cached))) {
    cached.reset();
  }
  if (model.settings.offline) {
    if (cached) return {model.settings, *cached};
    fail(ErrorKind::kNetwork, "{} is neither a folder nor in the cache {}; unset HF_HUB_OFFLINE to download it", name,
         model.settings.cache.string());
  }
  try {
    model.settings.waits_for_hub = !cached;
    HubConnection connection(model.settings);
    model.repository = look_up_repository(connection, model.settings, name, revision);
    // Whatever the newest commit's own snapshot lacks, such as a licence, no other copy can supply.
    if (cached == cache.snapshot(model.repository->commit)) cached.reset();
    model.settings.waits_for_hub = !cached;
    download_model(model, cache, revision, need);
    model.settings.waits_for_hub = true;
    return model;
  } catch (const Error& error) {
    if (!cached || error.kind() != ErrorKind::kNetwork) throw;
    if (model.repository) {
      warn("using the cached copy of {}, which is not the newest: {}", name, error.what());
    } else {
      warn("using the cached copy of {}, since the hub did not say whether there is a newer one", name);
    }
    return {model.settings, *cached};
  }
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

// A torch file has a header before each tensor, and to fetch them all would take hundreds of requests. So a safetensors
// file of the same tensors stands in for it.
void write_torch_stand_in(HubConnection& connection, const HubModel& model, const RemoteFile& file,
                          const fs::path& folder) {
  const auto read = [&](int64_t offset, int64_t bytes) {
    std::string text;
    if (bytes == 0) return text;
    read_remote_file(connection, model.settings, *model.repository, file, {offset, offset + bytes},
                     [&](std::string_view data) { text += data; });
    return text;
  };
  std::vector<TensorLayout> layout;
  int64_t bytes = 0;
  for (const PickledTensor& tensor :
       list_torch_tensors({model.repository->name + "/" + file.name, file.size, read, 1 << 18})) {
    if (tensor.type != DType::kOther) bytes += layout.emplace_back(tensor).bytes();
  }
  const std::string header = safetensors_header(layout, "pt");
  const File shard(folder / fmt::format("model-{}.safetensors", fs::path(file.name).filename().string()),
                   File::Open::kCreate);
  shard.write_at(0, header.data(), std::ssize(header));
  shard.resize(std::ssize(header) + bytes);
}

void fill_with_headers(const HubModel& model, const fs::path& folder) {
  const Repository& repository = *model.repository;
  const ModelCache cache(model.settings, repository.name);
  HubConnection connection(model.settings);
  const bool all_cached = std::ranges::all_of(
      model.weights, [&](const RemoteFile& file) { return cache.find_file(repository.commit, file).has_value(); });
  for (const auto& files : {files_where(repository.files, is_description), model.weights}) {
    for (const RemoteFile& file : files) {
      fs::create_directories((folder / file.name).parent_path());
      if (is_torch_file(file) && !all_cached) {
        write_torch_stand_in(connection, model, file, folder);
      } else if (const auto copy = cache.find_file(repository.commit, file)) {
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
  return fetch_model(name_or_folder, options.revision, Need::kWeights).snapshot;
}

fs::path resolve_tokenizer(const std::string& name_or_folder, const HubOptions& options) {
  if (is_model_folder(name_or_folder)) return name_or_folder;
  return fetch_model(name_or_folder, options.revision, Need::kTokenizer).snapshot;
}

ModelHeaders::ModelHeaders(const std::string& name_or_folder, const HubOptions& options) : folder_(name_or_folder) {
  if (is_model_folder(name_or_folder)) return;
  const HubModel model = fetch_model(name_or_folder, options.revision, Need::kHeaders);
  folder_ = model.snapshot;
  if (!model.repository) return;

  const ModelCache cache(model.settings, name_or_folder);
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
