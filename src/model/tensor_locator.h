#pragma once

#include <string>
#include <unordered_set>
#include <vector>

#include "families/model_config.h"
#include "format/float_modes.h"
#include "model/fp8_scales.h"
#include "model/packed_release.h"

namespace bitsmith {

struct Located {
  std::vector<MatrixView> matrices;         // tensor.count of them; a vector comes as one dense matrix
  std::vector<const StoredTensor*> stored;  // one, or one for each expert
};

// Finds declared tensors among a folder's, whatever their layout, and checks types and shapes. What is stored decides
// how it is read; the config's quantization settings only give block sizes and explain errors.
class TensorLocator {
 public:
  // Refuses unknown name prefixes. `shards` and `config` must outlive it.
  TensorLocator(const fs::path& folder, const ShardSet& shards, const Json& config);
  TensorLocator(const fs::path& folder, const ShardSet& shards, const Json& config, NamePrefixes prefixes);

  const NamePrefixes& prefixes() const { return prefixes_; }
  // Whether the tensor is stored under its MLX name.
  bool has(const TensorInfo& tensor) const {
    return find_weight(shards_, prefixes_.name_of(tensor) + (tensor.is_matrix() ? ".weight" : "")) != nullptr;
  }
  Located locate(const TensorInfo& tensor);
  // By stored name. `shape` is [rows, cols], or [count, rows, cols] for a stack.
  std::vector<MatrixView> take_matrices(const std::string& name, const Shape& shape);
  // The name and shape of the weights that a stored tensor stands for, which differ from its own if it is packed.
  TensorLayout unpacked(const StoredTensor& stored);
  bool has_located(std::string_view name) const { return located_.contains(name); }

 private:
  const StoredTensor& take(const std::string& name, const std::string& needed_by = {});
  Dense take_floats(const std::string& name, const Shape& shape, const std::string& needed_by = {});
  void check_shape(const StoredTensor& tensor, const Shape& shape) const;
  [[noreturn]] void refuse_quantized(const std::string& evidence) const;
  void refuse_if_packed(const std::string& name) const;
  std::vector<MatrixView> take_fp8(const StoredTensor& codes, const Shape& shape);
  const PackedRelease& packed_release();
  MatrixView take_packed(const StoredTensor& codes, const Shape& shape);
  std::vector<MatrixView> take_small_floats(const StoredTensor& codes, const Shape& shape);
  MatrixView take_affine(const StoredTensor& codes, const Shape& shape);
  SourceName choose_name(const TensorInfo& tensor) const;
  Located locate_values(const TensorInfo& tensor, const SourceName& source);
  std::vector<MatrixView> take_alternate_mxfp4(const TensorInfo& stack, const SourceName& source);
  std::vector<MatrixView> take_rearranged(const TensorInfo& stack, const SourceName& source);

  std::string folder_;
  const ShardSet& shards_;
  const Json& config_;
  NamePrefixes prefixes_;
  std::vector<BlockSize> block_sizes_;
  std::optional<PackedRelease> packed_;  // from the first packed matrix on
  std::unordered_set<std::string_view> located_;
};

// The stored name of one expert's matrix, or of the tensor that holds it.
std::string source_name(const TensorInfo& tensor, const SourceName& source, const NamePrefixes& prefixes,
                        int64_t expert);
// TensorInfo::integers as they are stored.
Bytes integer_bytes(const TensorInfo& tensor);
// Of the stored floats that hold a tensor by head or in columns.
Shape rearranged_shape(const TensorInfo& tensor, const SourceName& source);

// A tensor's matrix, from the stored one of that expert or the stored rows of that head.
MatrixView part_of_stored(const TensorInfo& tensor, const SourceName& source, MatrixView stored);

}  // namespace bitsmith
