#pragma once

#include "blocks/layer.h"

namespace bitsmith {

// Causal attention with grouped keys and rotary positions.
class Attention : public Block {
 public:
  struct Options {
    AttentionShape shape;
    Rotary rotary;
    std::optional<NormOptions> qk_norm;  // on each head of the queries and the keys
    bool output_gate = false;            // q_proj holds a query and a gate for each head; it needs qk_norm
    bool qkv_bias = false, output_bias = false;
  };

  Attention(Layer& layer, const std::string& path, const Options& options);

  void forward(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const override;
  bool mixes_tokens() const override { return true; }
  int64_t state_floats(int64_t positions) const override;
  int64_t scratch_floats() const override;

 private:
  int64_t query_width() const { return int64_t{options_.shape.heads} * options_.shape.head_dim; }
  int64_t key_width() const { return int64_t{options_.shape.kv_heads} * options_.shape.head_dim; }
  // Returns the writer's input.
  Rows attend(const Tensors& tensors, Rows query, Rows key, Rows value, const Pass& pass) const;

  Options options_;
  int layer_;
  Slot query_, key_, value_;
  Slot query_bias_, key_bias_, value_bias_, output_bias_;
  std::optional<Norm> query_norm_, key_norm_;
};

}  // namespace bitsmith
