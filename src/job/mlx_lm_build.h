#pragma once

#include <map>
#include <mutex>

#include "backend/backend.h"
#include "format/affine.h"
#include "recipe/blueprint.h"

namespace bitsmith {

// What `mlx_lm.convert -q --q-bits BITS` writes.
Recipe mlx_lm_recipe(int bits);
// The width whose build is nearest to this size. If that build is smaller by over 2%, it would flatter ours, so
// the next width follows.
std::vector<int> mlx_lm_bits_near(const ModelFiles& source, int64_t bytes);

// That build, to be scored and never stored: a layer is quantized when it is asked for. Unlike those of a stored model,
// a layer's views last only until release().
class MlxLmBuild final : public TensorSource {
 public:
  MlxLmBuild(const ModelFiles& source, int bits, Backend& backend);

  const ModelConfig& config() const override { return config_; }
  int64_t bytes() const override { return blueprint_.bytes(); }
  const std::vector<MatrixView>& matrices(const TensorInfo& tensor) const override;
  std::vector<float> values(const TensorInfo& tensor) const override;
  void release() const override;

 private:
  struct Held {
    std::vector<AffineMatrix> quantized;
    std::vector<uint8_t> dense;
    std::vector<MatrixView> views;
  };

  void convert(const TensorChoice& choice, Held& held) const;

  const ModelFiles& source_;
  Backend& backend_;
  ModelConfig config_;
  Blueprint blueprint_;
  mutable std::mutex mutex_;
  mutable std::map<std::pair<int, Slot>, Held> held_;
};

}  // namespace bitsmith
