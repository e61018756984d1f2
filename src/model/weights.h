#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "model/model_files.h"

namespace bitsmith {

// The tensors of one layer, or those outside the layers, by role. A copy is cheap, and any tensor of it
// can be replaced: that is how a candidate quantization is tried.
class Weights {
 public:
  // `layer` may be kOutsideLayers. There kHead is the embedding if the two are tied, and each is replaced by itself.
  Weights(const ModelFiles& files, int layer);

  const ModelConfig& config() const { return files_->config(); }
  int layer() const { return layer_; }
  LayerKind kind() const { return config().layers[layer_]; }

  bool has(Role role) const { return !matrices_[index(role)].empty() || !values_[index(role)].empty(); }
  const MatrixView& matrix(Role role) const { return matrices_[index(role)].front(); }
  std::span<const MatrixView> stack(Role role) const { return matrices_[index(role)]; }
  std::span<const float> values(Role role) const { return values_[index(role)]; }
  // kDeltaConv as the back end takes it: [conv_width, channels].
  std::span<const float> conv_taps() const { return conv_taps_; }

  // The caller keeps the matrices' bytes alive.
  void replace(Role role, std::vector<MatrixView> matrices) { matrices_[index(role)] = std::move(matrices); }
  void replace_values(Role role, std::vector<float> values);

  // Takes the files out of the resident set. Every layer stays usable.
  void release() const;

 private:
  static size_t index(Role role) { return static_cast<size_t>(role); }

  const ModelFiles* files_;
  int layer_;
  std::array<std::vector<MatrixView>, kRoleCount> matrices_;
  std::array<std::vector<float>, kRoleCount> values_;
  std::vector<float> conv_taps_;
};

// All of a model at once, for generation. The matrices stay in the mapped files.
struct Model {
  explicit Model(const fs::path& folder);

  const ModelConfig& config() const { return files.config(); }
  // The weight bytes that one decoded token reads.
  int64_t decode_bytes() const;

  ModelFiles files;
  Weights ends;  // embedding, final norm and head
  std::vector<Weights> layers;
  bool streamed = false;  // keep only the layer in use resident, which is slower
};

}  // namespace bitsmith
