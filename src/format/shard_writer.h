#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/file.h"
#include "format/safetensors.h"

namespace bitsmith {

struct ShardOptions {
  std::string format = "mlx";  // the header's metadata: "mlx" or "pt"
  int64_t max_shard_bytes = int64_t{5} << 30;
  bool keep_contents = false;  // reopen the files of an earlier run with the same layout
};

// Writes tensors whose layout is known ahead, in any order and from any thread.
class ShardWriter {
 public:
  ShardWriter(const fs::path& folder, const std::vector<TensorLayout>& tensors, const ShardOptions& options);

  // `offset` counts bytes from the start of the tensor.
  void write(std::string_view name, int64_t offset, Bytes data) const;
  struct Place {
    size_t shard;
    int64_t offset, bytes;
  };
  const Place& place_of(std::string_view name) const;
  const std::vector<Place>& headers() const { return headers_; }
  std::string file_name(size_t shard) const { return files_[shard].path().filename().string(); }
  void sync() const;
  void write_index(int64_t parameters) const;

 private:
  void open_shard(const fs::path& path, std::vector<TensorLayout> tensors, const ShardOptions& options);

  fs::path folder_;
  std::vector<File> files_;
  std::map<std::string, Place, std::less<>> places_;
  std::vector<Place> headers_;
};

}  // namespace bitsmith
