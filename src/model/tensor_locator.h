#pragma once

#include <string>
#include <unordered_set>
#include <vector>

#include "format/matrix.h"
#include "format/shard_set.h"
#include "model/tensor_table.h"

namespace bitsmith {

// Finds the tensor table's entries among a folder's tensors, whatever their layout, and checks types and shapes.
class TensorLocator {
 public:
  // Refuses a kind of quantization that it cannot read, and unknown name prefixes.
  TensorLocator(const fs::path& folder, const ShardSet& shards, const Json& config);

  const NamePrefixes& prefixes() const { return prefixes_; }
  // tensor.count views. A vector comes as one dense matrix.
  std::vector<MatrixView> locate(const TensorInfo& tensor);
  // By stored name. `shape` is [rows, cols], or [count, rows, cols] for a stack.
  std::vector<MatrixView> take_matrices(const std::string& name, const Shape& shape);
  bool has_located(std::string_view name) const { return located_.contains(name); }

 private:
  const StoredTensor& take(const std::string& name, const std::string& needed_by = {});
  Dense take_floats(const std::string& name, const Shape& shape, const std::string& needed_by = {});
  void check_shape(const StoredTensor& tensor, const Shape& shape) const;
  std::vector<MatrixView> take_fp8(const StoredTensor& codes, const Shape& shape);
  MatrixView take_affine(const StoredTensor& codes, const Shape& shape);
  std::vector<MatrixView> take_experts(const TensorInfo& tensor, const std::string& path);

  std::string folder_;
  const ShardSet& shards_;
  NamePrefixes prefixes_;
  int block_rows_ = 0, block_cols_ = 0;
  std::unordered_set<std::string_view> located_;
};

}  // namespace bitsmith
