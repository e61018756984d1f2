#include "calibrate/layer_job.h"

#include <algorithm>

#include "blocks/mixture.h"
#include "calibrate/expert_samples.h"
#include "calibrate/input_map.h"
#include "calibrate/steering.h"
#include "calibrate/writer_fit.h"

namespace bitsmith {

namespace {

// A tied head is also the embedding, whose errors matter in every direction alike.
constexpr double kTiedDamping = 0.01;

// Routers and small gates stay unquantized, but follow the map as the calibrated readers beside them do.
void fit_readers(LayerWork& work, std::span<const Slot> readers, DampedHessian hessian, ConstRows input_map) {
  for (const Slot slot : readers) {
    if (!work.target(slot).spec && input_map.rows > 0) {
      work.change_unquantized(slot, work.load(work.source.matrix(slot), input_map));
    }
    work.quantize(slot, 0, hessian, input_map);
    work.adopt(slot);
  }
}

void fit_norm_readers(LayerWork& work, const Norm& norm, std::span<const Slot> readers) {
  DampedHessian hessian;
  const RowBuffer input_map = fit_input_map(work, norm, readers, &hessian);
  fit_readers(work, readers, std::move(hessian), input_map);
}

// From here on the teacher stands after the branch, and the student before it.
void pass_teacher(LayerWork& work, const Branch& branch) {
  const Layer& layer = work.source.layer();
  work.streams.teacher.run_branch(branch, work.source);
  work.source.release();
  const int next_layer = layer.index + (&branch == &layer.branches.back() ? 1 : 0);
  work.steering =
      branch.joins_linearly() ? router_sensitivity(work.streams.source, next_layer, work.backend) : std::nullopt;
}

// Such a block must see whole sequences, so its writer's statistics come chunk by chunk.
void fit_token_mixer(LayerWork& work, const Branch& branch) {
  fit_norm_readers(work, branch.norm, branch.block->readers());
  pass_teacher(work, branch);
  const TokenSample tokens = every_token(inverse_row_energies(work.streams.teacher));
  WriterFit writer(work, branch, 0, true);
  if (writer.needs_statistics()) {
    work.streams.student.try_chunks(tokens.size(), [&](int64_t first, Rows residual, const Pass& pass) {
      writer.add(work.student, residual, tokens.batch(first, std::min(residual.rows, tokens.size() - first)), pass);
    });
  }
  writer.quantize();
}

// A block that treats each row by itself, on a sample of the rows. `index` picks the matrices if it has stacks.
// The writer is fitted to what the quantized readers give it. Threads may work on different experts.
void fit_on_sample(LayerWork& work, const Branch& branch, int64_t index, bool whole_branch, DampedHessian hessian,
                   ConstRows input_map, const TokenSample& sample) {
  const Block& block = *branch.block;
  Tensors tensors = work.student;
  for (const Slot slot : block.readers()) tensors.replace(slot, {work.quantize(slot, index, hessian, input_map)});
  hessian = {};
  WriterFit writer(work, branch, index, whole_branch);
  if (writer.needs_statistics()) {
    Workspace scratch;
    RowBuffer residual;
    for_each_batch(sample, [&](const TokenBatch& batch) {
      writer.add(tensors, gather_rows(work.streams.student.hidden(), batch.rows, residual), batch,
                 {work.backend, scratch, {}, {kStudentActivations}});
    });
  }
  writer.quantize();
}

void fit_mlp(LayerWork& work, const Branch& branch) {
  const RowBuffer input_map = fit_input_map(work, branch.norm, branch.block->readers());
  pass_teacher(work, branch);
  const TokenSample tokens = every_token(inverse_row_energies(work.streams.teacher));
  fit_on_sample(work, branch, 0, true, DampedHessian(normed_hessian(work, branch.norm, tokens)), input_map, tokens);
}

void fit_mixture(LayerWork& work, const Branch& branch, const MixtureOfExperts& mixture) {
  std::vector<Slot> expert_readers = mixture.routed()->readers();
  if (mixture.shared()) std::ranges::copy(mixture.shared()->readers(), std::back_inserter(expert_readers));
  const RowBuffer input_map = fit_input_map(work, branch.norm, expert_readers);
  pass_teacher(work, branch);
  const TokenSample tokens = every_token(inverse_row_energies(work.streams.teacher));
  const Hessian all_tokens = normed_hessian(work, branch.norm, tokens);
  fit_readers(work, mixture.readers(), DampedHessian(all_tokens), input_map);

  const ExpertSamples samples = sample_experts(work, branch.norm, mixture, tokens);
  work.result.expert_tokens = samples.chosen;
  const auto fit_expert = [&](const std::shared_ptr<const Mlp>& part, int64_t index, const TokenSample& sample) {
    DampedHessian hessian(normed_hessian(work, branch.norm, sample), &all_tokens);
    fit_on_sample(work, {branch.norm, part}, index, false, std::move(hessian), input_map, sample);
  };
  const auto fit_routed = [&](int64_t expert, int) { fit_expert(mixture.routed(), expert, samples.routed[expert]); };
  if (work.settings.experts_in_parallel) {
    work.backend.pool().parallel_for(mixture.experts(), fit_routed);
  } else {
    for (int64_t expert = 0; expert < mixture.experts(); ++expert) fit_routed(expert, 0);
  }
  if (mixture.shared()) fit_expert(mixture.shared(), 0, samples.shared);
}

}  // namespace

LayerResult calibrate_layer(const Weights& layer, const LayerSettings& settings, Streams& streams, Backend& backend) {
  LayerWork work(layer, settings, streams, backend);
  for (int index = 0; const Branch& branch : layer.layer().branches) {
    if (const MixtureOfExperts* mixture = branch.block->as_mixture()) {
      fit_mixture(work, branch, *mixture);
    } else if (branch.block->mixes_tokens()) {
      fit_token_mixer(work, branch);
    } else {
      fit_mlp(work, branch);
    }
    for (const TensorInfo& tensor : layer.layer().tensors) {
      if (tensor.branch == index) work.adopt(tensor.slot);
    }
    ++index;
    if (settings.independent) {
      streams.student = streams.teacher;
    } else {
      streams.student.run_branch(branch, work.student);
    }
  }
  layer.release();
  return work.finish();
}

Quantized calibrate_embedding(const ModelFiles& source, const TensorTarget& target, DType dtype, Backend& backend) {
  DampedHessian readers(embedding_sensitivity(source, backend));
  return quantize_to({Weights(source, kOutsideLayers).matrix(kEmbeddingSlot), target, dtype}, readers, backend);
}

LayerResult calibrate_head(const Weights& outer, const LayerSettings& settings, Streams& streams, Backend& backend) {
  LayerWork work(outer, settings, streams, backend);
  const Norm& norm = *outer.config().final_norm;
  if (outer.config().tied_embeddings) {
    DampedHessian hessian(normed_hessian(work, norm, unweighted_tokens(streams.teacher)), nullptr, kTiedDamping);
    work.quantize(kEmbeddingSlot, 0, hessian);
  } else {
    work.result.tensors[kEmbeddingSlot] = {};
    fit_norm_readers(work, norm, std::array{kHeadSlot});
  }
  return work.finish();
}

}  // namespace bitsmith
