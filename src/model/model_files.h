#pragma once

#include <memory>
#include <vector>

#include "base/file.h"
#include "format/matrix.h"
#include "model/config.h"
#include "model/tensor_table.h"

namespace bitsmith {

class ShardSet;

// A model folder in any layout (Hugging Face or MLX; dense, FP8 or affine), seen through the tensor table.
// Opening reads headers only, and checks that every tensor is there with the right shape. Safe from any thread.
class ModelFiles {
 public:
  explicit ModelFiles(const fs::path& folder);
  ~ModelFiles();
  ModelFiles(const ModelFiles&) = delete;
  ModelFiles& operator=(const ModelFiles&) = delete;

  const fs::path& folder() const;
  const ModelConfig& config() const;
  const Json& config_json() const;
  const std::vector<TensorInfo>& tensors() const;
  // Tensor data of the text model, as stored.
  int64_t bytes() const;

  // For a matrix role: tensor.count views into the mapped files, valid while this object lives.
  std::vector<MatrixView> matrices(const TensorInfo& tensor) const;
  // For a vector role. Norms come as gains, with any 1 added in float32.
  std::vector<float> values(const TensorInfo& tensor) const;
  // The type of the values, or of the scales if the tensor is affine. kFp8 for FP8.
  DType stored_type(const TensorInfo& tensor) const;
  // Null if the model has no such tensor.
  const TensorInfo* find(Role role, int layer) const;

  // Whether any matrix is in MLX's affine format.
  bool is_affine() const;
  // Whether the files hold gain − 1 for the norms of is_shifted_norm.
  bool stores_shifted_norms() const;
  const NamePrefixes& prefixes() const;
  // The files as they are, for what the tensor table leaves out.
  const ShardSet& shards() const;
  // Whether a stored tensor belongs to the text model.
  bool uses(std::string_view stored_name) const;
  // Takes the files out of the resident set, with the pages that the system mapped around those that were read.
  void release() const;

 private:
  struct Contents;
  std::unique_ptr<Contents> contents_;
};

}  // namespace bitsmith
