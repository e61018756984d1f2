#include "calibrate/probe.h"

#include "calibrate/layer_job.h"

namespace bitsmith {

struct CalibratedProbe::State {
  Backend& backend;
  Streams streams;
  bool experts_in_parallel;
};

CalibratedProbe::CalibratedProbe(const ModelFiles& source, std::span<const Sequence> text, Backend& backend,
                                 SweepOptions options, bool experts_in_parallel) {
  options.max_memory /= 2;
  LayerSweep sweep(backend, Weights(source, kOutsideLayers), text, std::move(options));
  state_ = std::make_unique<State>(State{backend, {source, sweep, std::move(sweep)}, experts_in_parallel});
}

CalibratedProbe::~CalibratedProbe() = default;

MatricesByRole CalibratedProbe::next(const Weights& weights, const SpecsByRole& specs, DType scale_type) {
  LayerSettings settings{.dtype = scale_type, .independent = true, .experts_in_parallel = state_->experts_in_parallel};
  for (size_t role = 0; role < kRoleCount; ++role) settings.targets[role].spec = specs[role];
  const bool ends = weights.layer() == kOutsideLayers;
  LayerResult result = (ends ? calibrate_head : calibrate_layer)(weights, settings, state_->streams, state_->backend);
  constexpr auto kEmbedding = static_cast<size_t>(Role::kEmbedding);
  if (ends && specs[kEmbedding] && !weights.config().tied_embeddings) {
    result.roles[kEmbedding].matrices.push_back(
        calibrate_embedding(state_->streams.source, settings.targets[kEmbedding], scale_type, state_->backend));
  }
  MatricesByRole matrices;
  for (size_t role = 0; role < kRoleCount; ++role) {
    for (Quantized& quantized : result.roles[role].matrices) matrices[role].push_back(std::move(quantized.matrix));
  }
  return matrices;
}

}  // namespace bitsmith
