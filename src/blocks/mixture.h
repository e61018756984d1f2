#pragma once

#include "blocks/mlp.h"

namespace bitsmith {

// Σ weight · expert(x) over the experts that a softmax router chooses, plus σ(gate x) · shared(x).
class MixtureOfExperts : public Block {
 public:
  struct Options {
    int experts = 0, top_k = 0;
    int64_t width = 0;
    int64_t shared_width = 0;  // 0: no shared expert
    bool renormalize = false;  // the chosen experts' weights sum to 1
    std::string router = "gate";
    // The source's names for the experts' gate, up and down, below the block's path.
    std::vector<SourceName> gate_sources, up_sources, down_sources;
  };

  MixtureOfExperts(Layer& layer, const std::string& path, const Options& options);

  void forward(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const override;
  const MixtureOfExperts* as_mixture() const override { return this; }
  int64_t scratch_floats() const override;

  int experts() const { return options_.experts; }
  int top_k() const { return options_.top_k; }
  Slot router() const { return router_; }
  // Its parts, which read the same rows as the mixture. `shared` may be null.
  const std::shared_ptr<const Mlp>& routed() const { return routed_; }
  const std::shared_ptr<const Mlp>& shared() const { return shared_; }

  // The `ranks` likeliest experts of each row, in scratch. Those past top_k have weights on the scale of the chosen.
  const Routing& rank(const Tensors& tensors, ConstRows x, int ranks, const Pass& pass) const;
  // y ⊙= the shared expert's weight for each row.
  void apply_shared_gate(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const;

 private:
  void route(const Tensors& tensors, ConstRows x, int ranks, bool renormalize, const Pass& pass) const;
  void count_experts(const Experts& experts, const Timed& timed, const Pass& pass) const;

  Options options_;
  int layer_;
  Slot router_, shared_gate_ = kNoSlot;
  std::shared_ptr<const Mlp> routed_, shared_;
};

}  // namespace bitsmith
