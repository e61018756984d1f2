#include "format/shard_writer.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "format/shard_set.h"

namespace bitsmith {

ShardWriter::ShardWriter(const fs::path& folder, const std::vector<TensorLayout>& tensors, const ShardOptions& options)
    : folder_(folder) {
  std::vector<std::vector<TensorLayout>> shards(1);
  int64_t filled = 0;
  for (const TensorLayout& tensor : tensors) {
    if (filled > 0 && filled + tensor.bytes() > options.max_shard_bytes) {
      shards.emplace_back();
      filled = 0;
    }
    shards.back().push_back(tensor);
    filled += tensor.bytes();
  }
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string name = shards.size() == 1 ? "model.safetensors"
                                                : fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, shards.size());
    open_shard(folder / name, std::move(shards[i]), options);
  }
}

void ShardWriter::open_shard(const fs::path& path, std::vector<TensorLayout> tensors, const ShardOptions& options) {
  // The format allows no gaps, so tensors are kept aligned by putting those of rounder sizes first.
  std::ranges::stable_sort(tensors, std::greater(), [](const TensorLayout& tensor) {
    const int64_t size = tensor.bytes() | 64;
    return size & -size;
  });
  const std::string header = safetensors_header(tensors, options.format);
  int64_t end = std::ssize(header);
  headers_.push_back({files_.size(), 0, end});
  for (const TensorLayout& tensor : tensors) {
    places_.emplace(tensor.name, Place{files_.size(), end, tensor.bytes()});
    end += tensor.bytes();
  }
  const File& file = files_.emplace_back(path, options.keep_contents ? File::Open::kUpdate : File::Open::kCreate);

  if (options.keep_contents) return;
  file.write_at(0, header.data(), std::ssize(header));
  file.resize(end);
}

const ShardWriter::Place& ShardWriter::place_of(std::string_view name) const {
  const auto found = places_.find(name);
  BITSMITH_CHECK(found != places_.end());
  return found->second;
}

void ShardWriter::write(std::string_view name, int64_t offset, Bytes data) const {
  const Place& place = place_of(name);
  BITSMITH_CHECK(offset >= 0 && offset + std::ssize(data) <= place.bytes);
  files_[place.shard].write_at(place.offset + offset, data.data(), std::ssize(data));
}

void ShardWriter::sync() const {
  for (const File& file : files_) file.sync();
}

void ShardWriter::write_index(int64_t parameters) const {
  SortedJson index;
  int64_t bytes = 0;
  for (const auto& [name, place] : places_) {
    index["weight_map"][name] = file_name(place.shard);
    bytes += place.bytes;
  }
  index["metadata"]["total_size"] = bytes;
  index["metadata"]["total_parameters"] = parameters;
  write_file(folder_ / kShardIndexName, index.dump(2) + "\n");
}

}  // namespace bitsmith
