#include "calibrate/tied_embedding.h"

#include "blocks/mixture.h"
#include "calibrate/piece_sizes.h"

namespace bitsmith {

void weigh_as_embedding(DampedHessian& hessian, const Weights& first_layer, Backend& backend) {
  // Of the head's typical input, for all input projections together. On Granite the head's own error then rises by
  // under 5%.
  constexpr double kShare = 0.5;
  const double typical = hessian.typical_energy();
  const std::vector<Branch>& branches = first_layer.layer().branches;
  for (const Branch& branch : branches) {
    const MixtureOfExperts* mixture = branch.block->as_mixture();
    const std::vector<Slot>& inputs = mixture != nullptr && !mixture->has_latent()
                                          ? mixture->routed()->input_projections()
                                          : branch.block->input_projections();
    for (const Slot slot : inputs) {
      RowBuffer rows = sample_rows(first_layer.stack(slot), 2 * kBatchRows, backend);
      if (branch.inlet.gain() != kNoSlot) scale_columns(rows, first_layer.values(branch.inlet.gain()));
      hessian.add_directions(rows, kShare / static_cast<double>(branches.size() * inputs.size()) * typical, backend);
      first_layer.release();
    }
  }
}

}  // namespace bitsmith
