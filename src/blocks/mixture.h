#pragma once

#include "blocks/mlp.h"

namespace bitsmith {

// Σ weight · expert(x) over the experts that a router chooses, plus a shared expert, which may have a gate.
class MixtureOfExperts : public Block {
 public:
  // A router that weighs by sigmoids, not by a softmax; see SigmoidChoice.
  struct SigmoidRouter {
    int groups = 1, top_groups = 1;
    float scale = 1;  // of the weights
    // Below the block's path. If it is empty, there is none; by default it lies below the router's.
    std::optional<std::string> choice_bias = {};
    float least_sum = 1e-20F;  // added to the weights' sum before they are divided by it
  };

  struct Options {
    int experts = 0, top_k = 0;
    int64_t width = 0;
    int64_t shared_width = 0;  // 0: no shared expert
    bool renormalize = false;  // the chosen experts' weights sum to 1
    std::string router = "gate";
    // The source's names for the experts' gate, up and down, below the block's path.
    std::vector<SourceName> gate_sources, up_sources, down_sources;
    std::string stack = "switch_mlp", shared = "shared_expert";
    bool shared_gate = true;  // the shared expert's output is multiplied by σ(gate x)
    Nonlinearity nonlinearity = Nonlinearity::kSilu;
    bool bias = false;  // on the router and on the routed experts
    std::optional<SigmoidRouter> sigmoid = {};
    // With this epsilon, the router reads Pass::residual through a norm of its own, divided by √hidden, and each
    // expert's weight has a stored factor.
    std::optional<float> router_norm = {};
    // Only the names of their matrices count.
    Mlp::Options stack_names = {}, shared_names = {};
    // If it is not 0, the routed experts work at this width, between two projections that they share.
    int64_t latent = 0;
  };

  // `path` may be empty.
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
  // It needs pass.residual.
  const Routing& rank(const Tensors& tensors, ConstRows x, int ranks, const Pass& pass) const;
  // What the routed experts read: x, or its projection in scratch.
  ConstRows expert_input(const Tensors& tensors, ConstRows x, const Pass& pass) const;
  bool has_latent() const { return options_.latent > 0; }
  // y ⊙= the shared expert's weight for each row.
  void apply_shared_gate(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const;

 private:
  // Returns false if an observer ends the block.
  bool route(const Tensors& tensors, ConstRows x, int ranks, bool renormalize, const Pass& pass) const;
  void add_routed(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const;
  void adjust_weights(const Tensors& tensors, bool renormalize, Routing& routing) const;
  void count_experts(const Experts& experts, const Timed& timed, const Pass& pass) const;

  Options options_;
  int layer_;
  Slot router_, router_bias_, shared_gate_ = kNoSlot, choice_bias_ = kNoSlot, expert_scales_ = kNoSlot;
  Slot into_latent_ = kNoSlot, from_latent_ = kNoSlot;
  std::vector<float> no_choice_bias_;
  Norm router_norm_;
  std::shared_ptr<const Mlp> routed_, shared_;
};

}  // namespace bitsmith
