#pragma once

#include "base/types.h"
#include "blocks/layer.h"

// Per-layer embeddings: each token has a short vector for every layer, made once at the start.
namespace bitsmith {

// Makes them, from a table of its own and from the token's embedding, at the start of Pass::carried.
class LayerEmbeddings {
 public:
  struct Options {
    int64_t vocab = 0, layers = 0, width = 0;
    NormOptions norm = {};
  };

  // `outer` holds the tensors outside the layers.
  LayerEmbeddings(Layer& outer, const Options& options);

  void forward(const Tensors& tensors, std::span<const Token> tokens, ConstRows embedded, const Pass& pass) const;

 private:
  int64_t width_;
  Slot table_, projection_;
  Norm norm_;
};

// projection(gelu(gate x) ⊙ this layer's vector)
class LayerEmbeddingGate : public Block {
 public:
  struct Options {
    int64_t width = 0;
  };

  // `path` is the start of its matrices' names.
  LayerEmbeddingGate(Layer& layer, const std::string& path, const Options& options);

  void forward(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const override;
  bool reads_carried() const override { return true; }
  int64_t scratch_floats() const override { return width_; }

 private:
  int64_t width_, column_;
};

}  // namespace bitsmith
