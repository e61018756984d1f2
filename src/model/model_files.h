#pragma once

#include <memory>
#include <vector>

#include "base/file.h"
#include "format/matrix.h"
#include "model/config.h"
#include "model/tensor_table.h"

namespace bitsmith {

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

 private:
  struct Contents;
  std::unique_ptr<Contents> contents_;
};

}  // namespace bitsmith
