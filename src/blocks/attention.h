#pragma once

#include "blocks/indexer.h"

namespace bitsmith {

// Causal attention with grouped keys and rotary positions.
class Attention : public Block {
 public:
  // Which matrices give the queries, keys and values.
  enum class Projections {
    kThree,
    kFused,          // qkv_proj
    kValuesAreKeys,  // no v_proj: the values are the keys before their norm
    kQueriesOnly,    // the keys and values are an earlier layer's, from Pass::carried
  };

  struct Options {
    AttentionShape shape;
    Rotary rotary;                       // without frequencies, positions play no part
    std::optional<NormOptions> qk_norm;  // on each head of the queries and the keys
    bool output_gate = false;            // q_proj holds a query and a gate for each head; it needs qk_norm
    bool qkv_bias = false, output_bias = false;
    Projections projections = Projections::kThree;
    bool norms_span_heads = false;  // qk_norm takes all heads as one
    bool value_norm = false;        // as qk_norm, without a gain
    bool sinks = false;
    // Where the finished keys, then the values, lie in Pass::carried for the layers that share them.
    std::optional<int64_t> shared_column = {};
    // Queries are multiplied by 1 + growth · ln(1 + ⌊position / growth_period⌋).
    float query_growth = 0;
    int64_t growth_period = 1;
    std::string output_name = "o_proj", norm_suffix = "_norm";
    bool gate_projection = false;  // the output's gate has a matrix of its own, gate_proj
    bool norms_have_gains = true;  // of qk_norm
    std::optional<Indexer::Options> indexer = {};
  };

  Attention(Layer& layer, const std::string& path, const Options& options);

  void forward(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const override;
  void visit_head_metrics(const Tensors& tensors, ConstRows x, std::span<const int64_t> distances, const Pass& pass,
                          HeadVisitor visit) const override;
  bool mixes_tokens() const override { return true; }
  bool reads_carried() const override { return options_.projections == Projections::kQueriesOnly; }
  bool writes_carried() const override { return options_.shared_column && !reads_carried(); }
  int64_t state_floats(int64_t positions) const override;
  int window() const override { return options_.shape.window; }
  int64_t scratch_floats() const override;

 private:
  struct Inputs {
    Rows query, key, value;
  };

  int64_t query_width() const { return int64_t{options_.shape.heads} * options_.shape.head_dim; }
  int64_t key_width() const { return int64_t{options_.shape.kv_heads} * options_.shape.head_dim; }
  Inputs project(const Tensors& tensors, ConstRows x, const Pass& pass) const;
  Rows finish_queries(const Tensors& tensors, Rows query, const Pass& pass) const;
  void finish_keys(const Tensors& tensors, Rows key, Rows value, const Pass& pass) const;
  void rotate(Rows x, const Pass& pass) const;
  // Returns the output projection's input.
  Rows attend(const Tensors& tensors, const Inputs& inputs, AttentionShape shape, const Pass& pass) const;

  Options options_;
  int layer_;
  Slot query_bias_ = kNoSlot, key_bias_ = kNoSlot, value_bias_ = kNoSlot, sinks_ = kNoSlot;
  Slot gate_ = kNoSlot;
  Norm query_norm_, key_norm_, value_norm_;
  std::optional<Indexer> indexer_;
};

}  // namespace bitsmith
