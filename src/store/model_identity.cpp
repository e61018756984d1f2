#include "store/model_identity.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/sha256.h"
#include "format/shard_set.h"
#include "format/side_file_names.h"
#include "format/torch_file.h"
#include "store/checksum.h"

namespace bitsmith {

namespace {

// Both are empty if the file cannot be read, which is for its reader to report.
struct FileIdentity {
  std::string summary;  // its size, its date and a sample of its bytes
  // With its inode and change time. Archives and package stores give all files one date, and two builds may differ in
  // one matrix that no sample meets.
  std::string whole;
};

FileIdentity identify_file(const fs::path& path) {
  try {
    const File file(path, File::Open::kRead);
    const FileStamp stamp = file.stamp();
    const std::string summary = fmt::format("{} {} {}", stamp.size, stamp.modified, file.sample_hash());
    return {summary, fmt::format("{} {} {}", summary, stamp.inode, stamp.changed)};
  } catch (const std::runtime_error&) {
    return {};
  }
}

}  // namespace

bool defines_model(const fs::path& name) {
  const std::string text = name.generic_string();
  const auto ends_with_any = [&](std::initializer_list<std::string_view> endings) {
    return std::ranges::any_of(endings, [&](std::string_view ending) { return text.ends_with(ending); });
  };
  // Of the side files, all but the licences.
  if (is_text_side_file(text)) return ends_with_any({".json", ".jinja", ".model", "merges.txt"});
  if (name.has_parent_path() || text.starts_with('.')) return false;
  // Not every .json, since people keep recipes and reports beside a model.
  return text == "config.json" || text == kTorchIndexName || text == "adapter_model.bin" ||
         is_torch_weights_name(text) || ends_with_any({".safetensors", ".safetensors.index.json", "_config.json"});
}

std::vector<fs::path> indexed_shards(const fs::path& folder) {
  std::set<std::string> names;
  try {
    if (!fs::is_regular_file(folder / kShardIndexName)) return {};
    const SortedJson index = read_sorted_json(folder / kShardIndexName);
    for (const SortedJson& name : index.at("weight_map")) names.insert(name.get<std::string>());
  } catch (const std::exception&) {
    return {};
  }
  std::erase_if(names, [](const std::string& name) { return !name.ends_with(".safetensors"); });
  return {names.begin(), names.end()};
}

std::vector<fs::path> defining_files(const fs::path& folder) {
  std::vector<fs::path> names = indexed_shards(folder);
  std::error_code absent;
  for (const fs::path& below : {fs::path(), fs::path(kNamedTemplateFolder)}) {
    for (const fs::directory_entry& entry : fs::directory_iterator(folder / below, absent)) {
      if (const fs::path name = below / entry.path().filename(); defines_model(name)) names.push_back(name);
    }
  }
  std::erase_if(names, [&](const fs::path& name) { return !fs::is_regular_file(folder / name, absent); });
  std::ranges::sort(names);
  names.erase(std::unique(names.begin(), names.end()), names.end());
  return names;
}

std::string model_identity(const fs::path& folder) {
  Sha256 hash;
  for (const fs::path& name : defining_files(folder)) {
    hash.add(fmt::format("{} {}\n", name.string(), identify_file(folder / name).whole));
  }
  return hash.finish();
}

std::string content_identity(const fs::path& folder, ThreadPool& pool) {
  Sha256 hash;
  for (const fs::path& name : defining_files(folder)) {
    const File file(folder / name, File::Open::kRead);
    hash.add(fmt::format("{} {}\n", name.string(), checksum(file, 0, file.size(), pool)));
  }
  return hash.finish();
}

ModelWatch::ModelWatch(fs::path folder) : folder_(std::move(folder)) {
  for (const fs::path& name : defining_files(folder_)) summaries_[name] = identify_file(folder_ / name).summary;
}

void ModelWatch::check() const {
  for (const auto& [name, summary] : summaries_) {
    if (identify_file(folder_ / name).summary == summary) continue;
    fail(ErrorKind::kInput, "{} changed during the run; run again once nothing is changing it",
         (folder_ / name).string());
  }
}

}  // namespace bitsmith
