#pragma once

#include <memory>

#include "model/model_files.h"

namespace bitsmith {

// Where `quantize --keep-mtp` puts the head of a model, and mlx-vlm's users look for it.
fs::path mtp_folder_of(const fs::path& model);
// Whether the model's own files hold the head, as a source's do.
bool holds_mtp_head(const ModelFiles& model);

// The values of a model's MtpHead. The model must outlive them.
class MtpWeights {
 public:
  // From `folder`, or if that is empty, from the model's own files.
  explicit MtpWeights(const ModelFiles& model, const fs::path& folder = {});
  ~MtpWeights();

  const MtpHead& head() const { return head_; }
  // For one of head().tensors().
  const Tensors& holder_of(const TensorInfo& tensor) const { return tensor.layer == kOutsideLayers ? outer_ : layer_; }
  int64_t bytes() const { return bytes_; }
  // Of its own folder, as ShardSet::check_unchanged.
  void check_unchanged() const;
  // The weight bytes that one draft reads, without the model's own head.
  int64_t decode_bytes() const { return decode_bytes_; }

  // As MtpHead::forward.
  void forward(ConstRows hidden, Rows embedded, bool keys_only, const Pass& pass) const {
    head_.forward(outer_, layer_, hidden, embedded, keys_only, pass);
  }

 private:
  MtpHead head_;
  std::unique_ptr<ShardSet> own_shards_;
  Tensors outer_, layer_;
  int64_t bytes_ = 0, decode_bytes_ = 0;
};

}  // namespace bitsmith
