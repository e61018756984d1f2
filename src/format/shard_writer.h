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
  // Whether every file was there at its full size already.
  bool kept_contents() const { return kept_contents_; }
  void sync() const;
  void write_index(int64_t parameters) const;

 private:
  struct Place {
    size_t shard;
    int64_t offset, bytes;
  };

  void open_shard(const fs::path& path, std::vector<TensorLayout> tensors, const ShardOptions& options);
  const Place& place_of(std::string_view name) const;

  fs::path folder_;
  std::vector<File> files_;
  std::map<std::string, Place, std::less<>> places_;
  bool kept_contents_;
};

}  // namespace bitsmith
