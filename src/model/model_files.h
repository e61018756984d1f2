#pragma once

#include <memory>
#include <vector>

#include "base/file.h"
#include "families/family.h"
#include "model/tensor_source.h"

namespace bitsmith {

class ShardSet;

// What to do with MLX's mxfp4, nvfp4 and mxfp8, which are read only to be scored. Tensors that their family
// publishes as MXFP4 are always read.
enum class FloatModes { kRefuse, kRead };

// A model folder in any layout (Hugging Face or MLX; dense, FP8, packed integers or affine), seen through its family's
// declarations. Opening checks that every tensor is there with the right shape. It reads only headers, unless a tied
// head is stored as well and must be compared with the embedding.
class ModelFiles final : public TensorSource {
 public:
  explicit ModelFiles(const fs::path& folder, FloatModes float_modes = FloatModes::kRefuse);
  ~ModelFiles() override;

  const fs::path& folder() const;
  const ModelConfig& config() const override;
  // config.json, corrected where the tensors say otherwise.
  const Json& config_json() const;
  // Whether config.json calls the head tied although one of its own is stored.
  bool has_false_tie() const;
  // Whether the embedding is stored again as the head, for the reason that ModelConfig gives.
  bool repeats_embedding() const;
  // As ModelConfig::tensors gives them.
  const std::vector<TensorInfo>& tensors() const;
  int64_t bytes() const override;
  // Without streamed tables.
  int64_t resident_bytes() const;
  int64_t bytes(const TensorInfo& tensor) const;

  const std::vector<MatrixView>& matrices(const TensorInfo& tensor) const override;
  std::vector<float> values(const TensorInfo& tensor) const override;
  // The type of the values, or of the scales if the tensor is affine. kFp8 for FP8, kI32 for packed integers, and kU8
  // for the float modes.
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
  // The name of one that is neither used nor expected.
  std::optional<std::string> stray_tensor() const;
  void release() const override;

 private:
  struct Contents;
  std::unique_ptr<Contents> contents_;
};

// Of a head for multi-token prediction; see model/mtp_weights.h.
bool is_mtp_tensor(std::string_view stored_name);

}  // namespace bitsmith
