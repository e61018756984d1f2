#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "base/file.h"
#include "format/safetensors.h"

namespace bitsmith {

inline constexpr std::string_view kShardIndexName = "model.safetensors.index.json";
// Where a merged adapter keeps its shards. Their tensors take the place of those of the same name in the others.
inline constexpr std::string_view kOverlayFolder = "bitsmith-merged";

struct Shard : Safetensors {
  fs::path path;

  bool is_marked_mlx() const { return metadata.contains("format") && metadata.at("format") == "mlx"; }
};

// The weight files of a folder, mapped and checked. They are found through the index, or by name without one.
class ShardSet {
 public:
  explicit ShardSet(const fs::path& folder);

  const std::vector<Shard>& shards() const { return shards_; }
  // Those of all shards, in their order.
  const std::vector<const StoredTensor*>& tensors() const { return tensors_; }
  // Null if there is none.
  const StoredTensor* find(std::string_view name) const;
  // Whether the folder's index named none of the files, and was passed over.
  bool has_stale_index() const { return stale_index_; }
  // Takes every file out of the resident set. They stay readable.
  void release() const;
  // As MappedFile::check_unchanged.
  void check_unchanged() const;

 private:
  std::vector<MappedFile> mappings_;
  std::vector<Shard> shards_;
  std::vector<const StoredTensor*> tensors_;
  std::unordered_map<std::string_view, const StoredTensor*> by_name_;
  bool stale_index_ = false;
};

}  // namespace bitsmith
