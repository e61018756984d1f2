#include "calibrate/layer_job.h"

#include <algorithm>
#include <deque>
#include <map>

#include "blocks/mixture.h"
#include "calibrate/block_fit.h"
#include "calibrate/expert_fit.h"
#include "calibrate/inner_fit.h"
#include "calibrate/rounded_branch.h"
#include "calibrate/tied_embedding.h"

namespace bitsmith {

namespace {

// A tied head is also the embedding, whose errors matter in every direction.
constexpr double kTiedDamping = 0.01;

void fit_mixture(LayerWork& work, const Branch& branch, const MixtureOfExperts& mixture, const TokenSample& tokens) {
  const bool calibrates_routers = work.calibrates_any(mixture.input_projections());
  const Hessian all_tokens = InletRows(work, branch.inlet).hessian(tokens);
  DampedHessian hessian = calibrates_routers ? DampedHessian(all_tokens, nullptr, work.backend) : DampedHessian();
  for (const Slot slot : mixture.input_projections()) {
    work.quantize(slot, 0, hessian);
    work.adopt(slot);
  }
  hessian = {};
  if (!mixture.has_latent()) fit_inner_matrices(work, branch, tokens, work.student);
  if (work.source.layer().tensors[mixture.routed()->output_projection()].copied && !mixture.shared()) return;

  const ExpertSamples samples = sample_experts(work, branch, tokens);
  work.result.expert_tokens = samples.chosen;
  if (mixture.has_latent()) {
    fit_routed_experts(work, samples, InletRows(work, samples.branch.inlet, samples.rows()).hessian(tokens));
    for (const Slot slot : mixture.routed()->input_projections()) work.adopt(slot);
    work.adopt(mixture.routed()->output_projection());
    fit_inner_matrices(work, branch, tokens, work.student);
  } else {
    fit_routed_experts(work, samples, all_tokens);
  }

  if (mixture.shared()) fit_block(work, {{branch.inlet, mixture.shared()}, samples.shared, 0, &all_tokens});
}

// The teacher has passed the branch, and the student does so here.
void fit_branch(LayerWork& work, int index, const TokenSample& tokens) {
  const Layer& layer = work.source.layer();
  const Branch& branch = layer.branches[index];
  for (const TensorInfo& tensor : layer.tensors) {
    if (tensor.branch != index || !tensor.uncalibrated) continue;
    work.quantize_plainly(tensor.slot);
    work.adopt(tensor.slot);
  }
  fit_inlet(work, branch.inlet, tokens);
  std::optional<KeptInputs> kept;
  if (const MixtureOfExperts* mixture = branch.block->as_mixture()) {
    fit_mixture(work, branch, *mixture, tokens);
  } else {
    if (const int64_t width = KeptInputs::width_of(layer, branch))
      kept.emplace(tokens.size(), width, work.settings.kept_inputs, work.backend.pool());
    fit_block(work, {.branch = branch, .sample = tokens, .kept = kept ? &*kept : nullptr});
  }
  for (const TensorInfo& tensor : layer.tensors) {
    if (tensor.branch == index) work.adopt(tensor.slot);
  }
  work.streams.student.finish_branch(branch, work.student, [&](int64_t first, int64_t count) {
    return kept ? kept->read(first, count) : ConstRows();
  });
}

}  // namespace

std::vector<LayerResult> calibrate_layer(const Weights& layer, std::span<const LayerJob> jobs, Backend& backend) {
  std::deque<LayerWork> works;
  for (const LayerJob& job : jobs) works.emplace_back(layer, job.settings, job.streams, backend);
  for (int index = 0; index < std::ssize(layer.layer().branches); ++index) {
    std::map<Activations, const LayerSweep*> passed;
    for (LayerWork& work : works) {
      LayerSweep& teacher = work.streams.teacher;
      if (const auto [earlier, is_first] = passed.try_emplace(teacher.activations(), &teacher); is_first) {
        teacher.run_branch(layer.layer().branches[index],
                           RoundedBranch(layer, index, teacher.activations(), backend).weights());
        layer.release();
      } else {
        teacher = *earlier->second;
      }
      fit_branch(work, index, every_token(inverse_row_energies(teacher, backend.pool())));
    }
  }
  layer.release();
  std::vector<LayerResult> results;
  results.reserve(works.size());
  for (LayerWork& work : works) results.push_back(work.finish());
  return results;
}

Quantized quantize_embedding(const Weights& outer, const TensorTarget& target, DType dtype, Backend& backend) {
  DampedHessian none;
  return quantize_to({outer.matrix(kEmbeddingSlot), target, dtype}, none, backend);
}

LayerResult calibrate_head(const Weights& outer, const LayerSettings& settings, Streams& streams, Backend& backend,
                           const Weights* first_layer) {
  LayerWork work(outer, settings, streams, backend);
  const bool tied = outer.config().tied_embeddings;
  const Slot slot = tied ? kEmbeddingSlot : kHeadSlot;
  if (!tied) work.result.tensors[kEmbeddingSlot] = {};
  DampedHessian hessian;
  // The per-layer embeddings get the uncalibrated search, as the embedding does.
  for (Slot other = kHeadSlot + 1; other < std::ssize(settings.targets); ++other) work.quantize_plainly(other);
  if (work.target(slot).calibrated()) {
    hessian = {InletRows(work, outer.config().final_norm).hessian(unweighted_tokens(streams.teacher)), nullptr, backend,
               tied ? kTiedDamping : 0};
    if (tied && first_layer != nullptr && hessian.informative()) weigh_as_embedding(hessian, *first_layer, backend);
  }
  work.quantize(slot, 0, hessian);
  return work.finish();
}

}  // namespace bitsmith
