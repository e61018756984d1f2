#include "format/shard_set.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"
#include "format/torch_file.h"

namespace bitsmith {

namespace {

using FileNames = std::set<std::string>;

constexpr std::string_view kShardExtension = ".safetensors";

FileNames files_in_index(const fs::path& path) {
  const SortedJson index = read_sorted_json(path);
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object()) {
    fail(ErrorKind::kInput, "{} has no weight_map; fetch it again or remove it", path.string());
  }
  FileNames names;
  for (const SortedJson& file : *map) {
    if (!file.is_string())
      fail(ErrorKind::kInput, "{}: weight_map must hold file names; fetch it again", path.string());
    names.insert(file.get<std::string>());
  }
  for (const std::string& name : names) {
    const fs::path file = fs::path(name).lexically_normal();
    if (file.empty() || file.is_absolute() || *file.begin() == "..") {
      fail(ErrorKind::kInput, "{} names '{}', which is outside the folder; fix or remove it", path.string(), name);
    }
  }
  return names;
}

// A name such as "model-00002-of-00004.safetensors" implies the names of the whole set.
FileNames numbered_set_of(const std::string& name) {
  constexpr size_t kDigits = 5;
  const size_t tail = 2 * kDigits + 4 + fs::path(name).extension().string().size();
  if (name.size() < tail || name.compare(name.size() - tail + kDigits, 4, "-of-") != 0) return {name};
  const size_t number_at = name.size() - tail;
  const int total = parse_integer<int>(name.substr(number_at + kDigits + 4, kDigits)).value_or(0);
  // A few tools count from zero.
  const int first = name.compare(number_at, kDigits, "00000") == 0 ? 0 : 1;
  FileNames names = {name};
  for (int number = first; number < first + total; ++number) {
    names.insert(std::string(name).replace(number_at, kDigits, fmt::format("{:05}", number)));
  }
  return names;
}

FileNames files_by_name(const fs::path& folder) {
  FileNames all, models, torch;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename().string();
    if (is_torch_weights_name(name)) torch.insert(name);
    if (!name.ends_with(kShardExtension) || name.starts_with('.')) continue;
    all.insert(name);
    if (name.starts_with("model")) models.insert(name);
  }
  if (all.empty() && torch.empty()) {
    fail(ErrorKind::kInput,
         "{} holds no .safetensors file and no pytorch_model.bin; other weight formats are not read, so save it as "
         "safetensors",
         folder.string());
  }
  if (models.empty() && !torch.empty() && fs::exists(folder / kTorchIndexName))
    return files_in_index(folder / kTorchIndexName);
  FileNames names;
  for (const std::string& name : !models.empty() ? models : !torch.empty() ? torch : all) {
    if (!names.contains(name)) names.merge(numbered_set_of(name));
  }
  return names;
}

void drop_overlaid_tensors(std::vector<Shard>& shards, const fs::path& overlay) {
  std::set<std::string> overlaid;
  for (const Shard& shard : shards) {
    if (shard.path.parent_path() != overlay) continue;
    for (const StoredTensor& tensor : shard.tensors) {
      // A merged matrix is never quantized, so MLX's other parts of it go too.
      const std::string path = tensor.name.ends_with(".weight") ? tensor.name.substr(0, tensor.name.rfind('.')) : "";
      overlaid.insert({tensor.name, path + ".scales", path + ".biases"});
    }
  }
  for (Shard& shard : shards) {
    if (shard.path.parent_path() == overlay) continue;
    std::erase_if(shard.tensors, [&](const StoredTensor& tensor) { return overlaid.contains(tensor.name); });
  }
}

}  // namespace

ShardSet::ShardSet(const fs::path& folder) {
  const fs::path index = folder / kShardIndexName;
  const auto present = [&](const std::string& name) { return fs::is_regular_file(folder / name); };
  FileNames names;
  if (fs::exists(index)) {
    names = files_in_index(index);
    stale_index_ = std::ranges::none_of(names, present);
  }
  if (names.empty() || stale_index_) names = files_by_name(folder);
  if (names.empty()) fail(ErrorKind::kInput, "{} names no file; fetch it again", (folder / kTorchIndexName).string());
  if (const auto missing = std::ranges::find_if_not(names, present); missing != names.end()) {
    fail(ErrorKind::kInput, "{} is missing, one of {} weight files; fetch it", (folder / *missing).string(),
         names.size());
  }
  if (stale_index_) warn("{} names none of the files present; reading the shards that are there", index.string());

  for (const std::string& name : names) {
    shards_.push_back({map_weight_file(folder / name, mappings_), folder / name});
  }
  drop_overlaid_tensors(shards_, folder / kOverlayFolder);
  for (const Shard& shard : shards_) {
    for (const StoredTensor& tensor : shard.tensors) {
      tensors_.push_back(&tensor);
      if (by_name_.emplace(tensor.name, &tensor).second) continue;
      fail(ErrorKind::kInput, "{} repeats tensor {} of another file; remove the files left from another build",
           shard.path.string(), tensor.name);
    }
  }
}

const StoredTensor* ShardSet::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : found->second;
}

void ShardSet::release() const {
  for (const MappedFile& mapping : mappings_) release_mapped(mapping.bytes());
}

void ShardSet::check_unchanged() const {
  for (const MappedFile& mapping : mappings_) mapping.check_unchanged();
}

}  // namespace bitsmith
