#pragma once

#include "blocks/layer.h"

namespace bitsmith {

// Multi-head latent attention. A position keeps only one normed latent and one rotated key for all heads. Each head's
// query is carried into the latent's space, and its result back out of it.
class LatentAttention : public Block {
 public:
  struct Options {
    int heads = 0;
    int query_rank = 0;  // 0: the queries come from one matrix, not from two with a norm between
    int latent = 0;
    int plain_dim = 0, rotary_dim = 0, value_dim = 0;  // of a head; its query has the first two
    float scale = 1;                                   // of the scores
    Rotary rotary = {};                                // it turns neighbours
    NormOptions norm = {};
    // On the output projection and the input projections, except a q_proj that is not low-rank.
    bool bias = false;
  };

  LatentAttention(Layer& layer, const std::string& path, const Options& options);

  void forward(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const override;
  bool mixes_tokens() const override { return true; }
  int64_t state_floats(int64_t positions) const override;
  int64_t scratch_floats() const override;

 private:
  int64_t key_width() const { return options_.latent + options_.rotary_dim; }
  // From the queries in the latent's space, whose rotary part is still to be filled in, to the mixed latents.
  Rows attend(const Tensors& tensors, ConstRows query_heads, Rows queries, Rows compressed, const Pass& pass) const;
  void project_heads(const Tensors& tensors, Slot stack, ConstRows x, Rows y, const Pass& pass) const;

  Options options_;
  int layer_;
  Slot query_up_ = kNoSlot, into_latent_, out_of_latent_;
  Slot query_bias_, key_bias_;
  Norm query_norm_, latent_norm_;
  std::vector<int32_t> pairs_apart_;  // the first of every rotated pair, then the second, as Backend::rope has them
};

}  // namespace bitsmith
