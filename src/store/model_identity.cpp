#include "store/model_identity.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/sha256.h"
#include "format/shard_set.h"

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
  if (name.filename().string().starts_with('.')) return false;
  if (name.has_parent_path()) return name.parent_path() == kNamedTemplatesFolder && name.extension() == ".jinja";
  // Not every .json, since people keep recipes and reports beside a model.
  constexpr std::string_view kEndings[] = {".safetensors", ".safetensors.index.json", ".jinja", "_config.json"};
  constexpr std::string_view kNames[] = {"config.json",        "tokenizer.json", "tokenizer.model",
                                         "added_tokens.json",  "vocab.json",     "special_tokens_map.json",
                                         "chat_template.json", "merges.txt"};
  const std::string text = name.string();
  return std::ranges::count(kNames, text) > 0 ||
         std::ranges::any_of(kEndings, [&](std::string_view ending) { return text.ends_with(ending); });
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
  for (const fs::path& below : {fs::path(), fs::path(kNamedTemplatesFolder)}) {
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
