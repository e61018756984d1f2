#pragma once

#include <optional>
#include <span>

#include "eval/passages.h"
#include "quant/quantizer.h"
#include "recipe/blueprint.h"

namespace bitsmith {

using MatricesBySlot = std::vector<std::vector<Quantized>>;

// The places in `trials` of one layer's tensors.
std::vector<size_t> trials_in(std::span<const TensorChoice> trials, const Weights& weights);

// The teacher's sweep, and for each probe a copy of it in which some tensors are quantized. All pass a layer together,
// so the source is read once. Probes take the teacher's routes: any small change swaps a few experts, which would add
// the same KL to all. Each probe runs on one rank, and the teacher on all.
struct Probes {
  Probes(std::span<const TensorChoice> all_trials, std::vector<int> probe_of_trial, LayerSweep start, Backend& device);

  void start_embedding_probes(const Weights& outer, const Passages& passages, const SweepOptions& options);
  // `follow` gets each branch and its routes, to move another sweep along.
  void run_layer(const Weights& layer, FunctionRef<void(const Branch&, const Routes&)> follow);
  // Gives every rank the sweeps and movements of the others' probes.
  void gather();
  // Of one slot, or of all.
  MatricesBySlot quantize(const Weights& weights, Slot only = kNoSlot) const;

  std::span<const TensorChoice> trials;
  std::vector<int> probe_of;      // for each trial
  std::vector<double> movements;  // for each trial: how far it alone moves the hidden rows
  LayerSweep teacher;
  std::vector<std::optional<LayerSweep>> sweeps;  // for each probe; none until its first tensor is reached
  Backend& backend;

 private:
  void run_own(const Weights& layer, int branch_index, const MatricesBySlot& quantized,
               FunctionRef<void(const Branch&, const Routes&)> follow);

  std::vector<size_t> own_probes_;
};

}  // namespace bitsmith
