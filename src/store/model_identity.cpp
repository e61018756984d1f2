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

namespace bitsmith {

namespace {

// Empty if the file cannot be read, which is for its reader to report.
std::string file_identity(const fs::path& path) {
  constexpr int64_t kSamples = 16, kSampleBytes = 4096;
  try {
    const File file(path, File::Open::kRead);
    const int64_t size = file.size();
    Sha256 hash;
    hash.add(fmt::format("{} {};", size, static_cast<int64_t>(fs::last_write_time(path).time_since_epoch().count())));
    std::string sample(std::min(size, kSampleBytes), '\0');
    for (int64_t s = 0; s < kSamples; ++s) {
      file.read_at((size - std::ssize(sample)) * s / (kSamples - 1), sample.data(), std::ssize(sample));
      hash.add(sample);
    }
    return hash.finish();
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
  return text == "config.json" || ends_with_any({".safetensors", ".safetensors.index.json", "_config.json"});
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
    hash.add(fmt::format("{} {}\n", name.string(), file_identity(folder / name)));
  }
  return hash.finish();
}

ModelWatch::ModelWatch(fs::path folder) : folder_(std::move(folder)) {
  for (const fs::path& name : defining_files(folder_)) identities_[name] = file_identity(folder_ / name);
}

void ModelWatch::check() const {
  for (const auto& [name, identity] : identities_) {
    if (file_identity(folder_ / name) == identity) continue;
    fail(ErrorKind::kInput, "{} changed during the run; run again once nothing is changing it",
         (folder_ / name).string());
  }
}

}  // namespace bitsmith
