#include "calibrate/probe.h"

namespace bitsmith {

namespace {

Streams two_streams(LayerSweep sweep) { return {sweep, std::move(sweep)}; }

}  // namespace

CalibratedProbe::CalibratedProbe(const ModelFiles& source, std::span<const Sequence> text, Backend& backend,
                                 const SweepOptions& options, bool experts_in_parallel)
    : backend_(backend),
      streams_(two_streams({backend, Weights(source, kOutsideLayers), text, options})),
      experts_in_parallel_(experts_in_parallel) {}

MatricesBySlot CalibratedProbe::next(const Weights& weights, const SpecsBySlot& specs, DType scale_type) {
  LayerSettings settings{.dtype = scale_type, .independent = true, .experts_in_parallel = experts_in_parallel_};
  for (const std::optional<AffineSpec>& spec : specs) settings.targets.push_back({spec});
  const bool outer = weights.layer().index == kOutsideLayers;
  LayerResult result = (outer ? calibrate_head : calibrate_layer)(weights, settings, streams_, backend_);
  if (outer && specs[kEmbeddingSlot] && !weights.config().tied_embeddings) {
    result.tensors[kEmbeddingSlot].push_back(
        quantize_embedding(weights, settings.targets[kEmbeddingSlot], scale_type, backend_));
  }
  MatricesBySlot matrices(specs.size());
  for (size_t slot = 0; slot < specs.size(); ++slot) {
    for (Quantized& quantized : result.tensors[slot]) matrices[slot].push_back(std::move(quantized.matrix));
  }
  return matrices;
}

}  // namespace bitsmith
