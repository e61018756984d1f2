#pragma once

#include <map>
#include <mutex>

#include "backend/backend.h"
#include "format/affine.h"
#include "recipe/blueprint.h"

namespace bitsmith {

// One width, with plain rounding: the rivals that a build is shown beside.
struct Rounding {
  int bits = 4;
  // As `mlx_lm.convert -q` does it, which keeps some of a few families' tensors at 8 bits. Else only routers are.
  bool as_mlx_lm = true;

  auto operator<=>(const Rounding&) const = default;
  Blueprint blueprint(const ModelFiles& source) const;
  std::string name() const;  // "mlx-lm 4-bit"
};

// mlx-lm's build of the nearest size, or the uniform one where mlx-lm lacks the family.
Rounding nearest_rounding(const ModelFiles& source, int64_t bytes);
// The narrowest uniform one of at least this size, so that a ratio to it flatters nothing. It counts as mlx-lm's where
// the two are the same.
std::optional<Rounding> rounding_of_at_least(const ModelFiles& source, int64_t bytes);

// Such a build, to be scored and never stored: a layer is quantized when it is asked for. Unlike those of a stored
// model, a layer's views last only until release().
class RoundedBuild final : public TensorSource {
 public:
  RoundedBuild(const ModelFiles& source, Rounding rounding, Backend& backend);

  const ModelConfig& config() const override { return config_; }
  int64_t bytes() const override { return blueprint_.bytes(); }
  const std::vector<MatrixView>& matrices(const TensorInfo& tensor) const override;
  std::vector<float> values(const TensorInfo& tensor) const override;
  RowRounding rounding(const TensorInfo& tensor) const override;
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
