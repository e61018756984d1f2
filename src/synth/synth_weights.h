#pragma once

#include <vector>

#include "checkpoint/tiles.h"
#include "families/model_config.h"
#include "format/affine.h"

namespace bitsmith {

struct Fp8Tile {
  std::vector<uint8_t> codes;
  std::vector<float> scales;  // one for each block of kTileRowStep × kTileRowStep, exact in BF16
};

struct Mxfp4Tile {
  std::vector<uint8_t> codes, scales;
};

// Seeded weights, scaled so that activations keep their size through any number of layers and routing follows
// the token. A tile's values depend only on the seed, the tensor and its place.
class SynthWeights {
 public:
  SynthWeights(const ModelConfig& config, uint64_t seed) : config_(config), seed_(seed) {}

  // Norms come as gains.
  void draw(const TensorInfo& tensor, const Tile& tile, Rows out) const;
  // All the tiles of one matrix.
  void draw_matrix(const TensorInfo& tensor, int64_t expert, Rows out) const;
  // Uniform codes with the same spread, which is far quicker than quantizing.
  AffineMatrix draw_codes(const TensorInfo& tensor, const Tile& tile, AffineSpec spec) const;
  Mxfp4Tile draw_mxfp4(const TensorInfo& tensor, const Tile& tile) const;

 private:
  float spread(const TensorInfo& tensor) const;
  uint64_t stream(const TensorInfo& tensor, const Tile& tile) const;

  const ModelConfig& config_;
  uint64_t seed_;
};

// `values` has at most kTileRowStep rows.
Fp8Tile round_to_fp8(ConstRows values);

}  // namespace bitsmith
