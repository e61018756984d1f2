#include "model/peak_activation.h"

#include <algorithm>
#include <cmath>

#include "base/interrupt.h"
#include "blocks/mixture.h"
#include "model/forward.h"
#include "model/memory_model.h"

namespace bitsmith {

namespace {

class PeakSearch : private Observer {
 public:
  PeakSearch(const TensorSource& model, std::span<const Token> tokens, std::span<const Slice> slices, Backend& backend)
      : model_(model),
        tokens_(tokens),
        hidden_(std::ssize(tokens), model.config().residual_width()),
        carried_(std::ssize(tokens), model.config().carried),
        pass_{.backend = backend, .scratch = scratch_, .batch = slices, .observer = this, .carried = carried_} {}

  PeakActivation run() {
    const Weights outer(model_, kOutsideLayers);
    embed(outer, tokens_, hidden_, pass_);
    see(hidden_);
    for (; layer_ < model_.config().layer_count(); ++layer_) {
      const Weights weights(model_, layer_);
      for (const Branch& branch : weights.layer().branches) {
        check_interrupt();
        model_.release();
        branch.forward(weights, hidden_, pass_);
        see(scratch_.normed);
        see(hidden_);
        if (const MixtureOfExperts* mixture = branch.block->as_mixture()) see_experts(*mixture, weights);
      }
    }
    --layer_;
    see(outer.config().final_norm.read(outer, hidden_, pass_));
    model_.release();
    return peak_;
  }

 private:
  // A NaN or an infinity comes from a damaged weight, which its reader reports by name.
  void see(ConstRows rows) {
    for (int64_t r = 0; r < rows.rows; ++r) {
      for (const float value : rows.row(r)) {
        if (std::abs(value) > peak_.size && std::isfinite(value)) peak_ = {std::abs(value), layer_};
      }
    }
  }

  bool on_output_projection(ConstRows x) override {
    see(x);
    return true;
  }
  bool on_inner_input(Slot, ConstRows x) override { return on_output_projection(x); }
  void on_product(ConstRows y) override { see(y); }

  // The mixture's own kernel shows only the weighted sum, so each expert runs again on the rows that chose it.
  void see_experts(const MixtureOfExperts& mixture, const Weights& weights) {
    const Block& expert_block = *mixture.routed();
    std::vector<Slot> slots = expert_block.input_projections();
    slots.push_back(expert_block.output_projection());
    const Routing routing = scratch_.routing;
    const RowBuffer normed(mixture.expert_input(weights, scratch_.normed, pass_));
    Tensors one = weights;
    Pass pass = pass_;
    for (; pass.expert < std::ssize(weights.stack(slots[0])); ++pass.expert) {
      RowBuffer x(std::ranges::count(routing.experts, pass.expert), normed.cols()), y(x.rows(), x.cols());
      if (x.rows() == 0) continue;
      for (int64_t pick = 0, row = 0; row < x.rows(); ++pick) {
        if (routing.experts[pick] == pass.expert) std::copy_n(normed[pick / routing.top_k], x.cols(), x[row++]);
      }
      for (const Slot slot : slots) one.replace(slot, {weights.stack(slot)[pass.expert]});
      expert_block.forward(one, x, y, pass);
      see(y);
    }
  }

  const TensorSource& model_;
  std::span<const Token> tokens_;

  RowBuffer hidden_, carried_;
  Workspace scratch_;
  Pass pass_;
  int layer_ = 0;
  PeakActivation peak_;
};

}  // namespace

PeakActivation find_peak_activation(const TensorSource& model, std::span<const std::vector<Token>> sequences,
                                    Backend& backend) {
  std::vector<Token> tokens;
  std::vector<Slice> slices;
  for (const std::vector<Token>& sequence : sequences) {
    slices.push_back({nullptr, 0, std::min<int64_t>(std::ssize(sequence), kPeakSearchTokens)});
    tokens.insert(tokens.end(), sequence.begin(), sequence.begin() + slices.back().length);
  }
  return tokens.empty() ? PeakActivation{} : PeakSearch(model, tokens, slices, backend).run();
}

int64_t peak_search_memory(const ModelFiles& model, int threads) {
  const MemoryModel memory(model);
  return memory.opening + memory.layer + memory.scratch(2 * kPeakSearchTokens, threads);
}

}  // namespace bitsmith
