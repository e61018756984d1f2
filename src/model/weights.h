#pragma once

#include <vector>

#include "model/model_files.h"

namespace bitsmith {

// The tensors of one layer, or those outside the layers, as a model's files hold them.
class Weights : public Tensors {
 public:
  // `index` may be kOutsideLayers. There the head is the embedding if the two are tied, and each is replaced by itself.
  Weights(const TensorSource& files, int index);

  const ModelConfig& config() const { return files_->config(); }
  const Layer& layer() const { return *layer_; }

  // Takes the files out of the resident set: this layer's ranges alone would leave the pages mapped around them.
  // Every layer stays usable.
  void release() const { files_->release(); }

 private:
  const TensorSource* files_;
  const Layer* layer_;
};

// All of a model at once, for generation. The matrices stay in the mapped files.
struct Model {
  explicit Model(const fs::path& folder);

  const ModelConfig& config() const { return files.config(); }
  // The weight bytes that one decoded token reads.
  int64_t decode_bytes() const;

  ModelFiles files;
  Weights outer;  // embedding, final norm and head
  std::vector<Weights> layers;
};

}  // namespace bitsmith
