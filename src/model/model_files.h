#pragma once

#include <memory>
#include <vector>

#include "base/file.h"
#include "families/family.h"
#include "format/matrix.h"

namespace bitsmith {

class ShardSet;

// A model folder in any layout (Hugging Face or MLX; dense, FP8 or affine), seen through its family's declarations.
// Opening checks that every tensor is there with the right shape. It reads only headers, unless a tied head is stored
// as well and must be compared with the embedding. Safe from any thread.
class ModelFiles {
 public:
  explicit ModelFiles(const fs::path& folder);
  ~ModelFiles();
  ModelFiles(const ModelFiles&) = delete;
  ModelFiles& operator=(const ModelFiles&) = delete;

  const fs::path& folder() const;
  const ModelConfig& config() const;
  // config.json, corrected where the tensors say otherwise.
  const Json& config_json() const;
  // Whether config.json calls the head tied although one of its own is stored.
  bool has_false_tie() const;
  // As ModelConfig::tensors gives them.
  const std::vector<TensorInfo>& tensors() const;
  // Tensor data as stored: of the text model, and of one tensor.
  int64_t bytes() const;
  int64_t bytes(const TensorInfo& tensor) const;

  // tensor.count views into the mapped files, valid while this object lives. A tied head is the embedding.
  const std::vector<MatrixView>& matrices(const TensorInfo& tensor) const;
  // For what is not a matrix. Norms come as gains, with any 1 added in float32.
  std::vector<float> values(const TensorInfo& tensor) const;
  // The type of the values, or of the scales if the tensor is affine. kFp8 for FP8.
  DType stored_type(const TensorInfo& tensor) const;
  // The name in the files of one of its matrices, with that of any FP8 scales, for errors.
  std::string stored_name(const TensorInfo& tensor, int64_t expert) const;

  // Whether any matrix is in MLX's affine format.
  bool is_affine() const;
  // Whether the folder was written for MLX, as opposed to a Hugging Face source.
  bool is_mlx() const;
  // Whether gains are stored as in a source; see Gain.
  bool has_source_gains() const;
  const NamePrefixes& prefixes() const;
  // The files as they are, for what the declarations leave out.
  const ShardSet& shards() const;
  // Whether a stored tensor belongs to the text model.
  bool uses(std::string_view stored_name) const;
  // Whether a stored tensor that the text model does not use is still expected beside it.
  bool expects(std::string_view stored_name) const;
  // Takes the files out of the resident set, with the pages that the system mapped around those that were read.
  void release() const;

 private:
  struct Contents;
  std::unique_ptr<Contents> contents_;
};

// A head for multi-token prediction, which is never run.
bool is_mtp_tensor(std::string_view stored_name);

}  // namespace bitsmith
