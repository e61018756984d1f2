#include "calibrate/layer_job.h"

#include <algorithm>

#include "calibrate/expert_samples.h"
#include "calibrate/input_map.h"
#include "calibrate/mlp_fit.h"
#include "calibrate/sensitivity.h"
#include "quant/output_drift.h"

namespace bitsmith {

namespace {

// A tied head is also the embedding, which cares for every direction alike.
constexpr double kTiedDamping = 0.01;

std::vector<Role> roles_present(const Weights& weights, std::initializer_list<Role> roles) {
  std::vector<Role> present;
  std::ranges::copy_if(roles, std::back_inserter(present), [&](Role role) { return weights.has(role); });
  return present;
}

// Routers and small gates stay unquantized, but follow the map as the calibrated readers beside them do.
void fit_readers(LayerWork& work, std::span<const Role> readers, InputModel inputs, ConstRows input_map) {
  for (const Role role : readers) {
    if (!work.target(role).spec && input_map.rows > 0) {
      work.change_unquantized(role, work.load(work.source.matrix(role), input_map));
    }
    work.quantize(role, 0, inputs, input_map);
    work.adopt(role);
  }
}

void fit_norm_readers(LayerWork& work, Role norm, std::initializer_list<Role> roles) {
  const std::vector<Role> readers = roles_present(work.source, roles);
  InputModel inputs;
  const RowBuffer input_map = fit_input_map(work, norm, readers, &inputs);
  fit_readers(work, readers, std::move(inputs), input_map);
}

// Gathers the statistics of the mixer's output projection, once the teacher has passed the mixer.
class MixerOutputObserver : public Observer {
 public:
  MixerOutputObserver(const LayerWork& work, const MatrixView& projection)
      : hessian(projection.cols),
        drift(projection.cols, projection.rows),
        work_(work),
        projection_(projection),
        weights_(inverse_row_energies(work.streams.teacher)) {}

  bool on_input(Site site, ConstRows x, const Routing*) override {
    const int64_t left = std::ssize(weights_) - first_row_;
    if (site != Site::kMixerOutput) return left > 0;
    x = x.slice_rows(0, std::min(x.rows, left));
    const std::span<const float> weights = std::span(weights_).subspan(first_row_, x.rows);
    copy_rows(x, weighted_.resize(x.rows, x.cols));
    weigh_rows(weighted_, weights);
    hessian.add(weighted_, weights, work_.backend);
    if (!work_.settings.independent) {
      const Rows misses = misses_of(x);
      weigh_rows(misses, weights);
      const int64_t early = std::clamp<int64_t>(std::ssize(weights_) / 2 - first_row_, 0, x.rows);
      for (const auto [half, first, count] : {std::array<int64_t, 3>{0, 0, early}, {1, early, x.rows - early}}) {
        if (count == 0) continue;
        drift.add(static_cast<int>(half), weighted_.view().slice_rows(first, count), misses.slice_rows(first, count),
                  work_.backend);
      }
    }
    first_row_ += x.rows;
    return false;
  }

  Hessian hessian;
  OutputDrift drift;

 private:
  Rows misses_of(ConstRows x) {
    const Rows misses = misses_.resize(x.rows, projection_.rows);
    work_.backend.matmul(projection_, x, misses);
    if (work_.source.has(Role::kAttentionOutBias)) {
      work_.backend.add({work_.source.values(Role::kAttentionOutBias).data(), misses.rows, misses.cols, 0}, misses);
    }
    work_.backend.add(work_.streams.student.hidden().read(first_row_, x.rows, spilled_), misses);
    subtract_rows(work_.streams.teacher.hidden().read(first_row_, x.rows, spilled_), misses, misses);
    return misses;
  }

  const LayerWork& work_;
  const MatrixView& projection_;
  std::vector<float> weights_;
  int64_t first_row_ = 0;
  RowBuffer weighted_, misses_, spilled_;
};

void fit_mixer_output(LayerWork& work, Role role) {
  InputModel inputs;
  RowBuffer wanted = work.load(work.source.matrix(role));
  if (work.target(role).calibrated()) {
    MixerOutputObserver observer(work, work.source.matrix(role));
    work.streams.student.run_mixer(work.student, &observer);
    inputs = InputModel(observer.hessian);
    if (inputs.informative() && !work.settings.independent) {
      observer.drift.correct(wanted, inputs.factor(work.target(role).spec->group, work.backend), work.backend);
    }
  }
  work.quantize(role, 0, inputs, {}, wanted);
  work.adopt(role);
}

void fit_routed_experts(LayerWork& work, const ExpertSamples& samples, const Hessian& all_tokens, ConstRows input_map) {
  const auto fit = [&](int64_t expert, int) {
    const TokenSample& sample = samples.routed[expert];
    InputModel inputs(normed_hessian(work, Role::kFeedForwardNorm, sample), &all_tokens);
    fit_mlp(work, {Role::kExpertGate, Role::kExpertUp, Role::kExpertDown, expert}, std::move(inputs), input_map,
            sample);
  };
  if (work.settings.experts_in_parallel) {
    work.backend.pool().parallel_for(std::ssize(samples.routed), fit);
  } else {
    for (int64_t expert = 0; expert < std::ssize(samples.routed); ++expert) fit(expert, 0);
  }
}

void fit_feed_forward(LayerWork& work, ConstRows input_map) {
  const TokenSample tokens = every_token(inverse_row_energies(work.streams.teacher));
  const Hessian hessian = normed_hessian(work, Role::kFeedForwardNorm, tokens);
  if (work.source.kind().experts) {
    fit_readers(work, roles_present(work.source, {Role::kRouter, Role::kSharedSwitch}), InputModel(hessian), input_map);
    const ExpertSamples samples = sample_experts(work, tokens);
    work.result.expert_tokens = samples.chosen;
    fit_routed_experts(work, samples, hessian, input_map);
    if (work.source.has(Role::kSharedGate)) {
      fit_mlp(work, {Role::kSharedGate, Role::kSharedUp, Role::kSharedDown},
              InputModel(normed_hessian(work, Role::kFeedForwardNorm, samples.shared), &hessian), input_map,
              samples.shared);
    }
  } else {
    fit_mlp(work, {Role::kMlpGate, Role::kMlpUp, Role::kMlpDown}, InputModel(hessian), input_map, tokens);
  }
  for (const Role role : {Role::kMlpGate, Role::kMlpUp, Role::kMlpDown, Role::kExpertGate, Role::kExpertUp,
                          Role::kExpertDown, Role::kSharedGate, Role::kSharedUp, Role::kSharedDown}) {
    work.adopt(role);
  }
}

}  // namespace

LayerResult calibrate_layer(const Weights& layer, const LayerSettings& settings, Streams& streams, Backend& backend) {
  LayerWork work(layer, settings, streams, backend);
  fit_norm_readers(
      work, Role::kMixerNorm,
      {Role::kQuery, Role::kKey, Role::kValue, Role::kDeltaQkv, Role::kDeltaZ, Role::kDeltaA, Role::kDeltaB});
  streams.teacher.run_mixer(layer);
  work.steering = router_sensitivity(streams.source, layer.layer(), backend);
  fit_mixer_output(work, layer.kind().delta_net ? Role::kDeltaOut : Role::kAttentionOut);
  if (settings.independent) {
    streams.student = streams.teacher;
  } else {
    streams.student.run_mixer(work.student);
  }

  const RowBuffer input_map = fit_input_map(
      work, Role::kFeedForwardNorm,
      roles_present(layer, {Role::kMlpGate, Role::kMlpUp, Role::kExpertGate, Role::kExpertUp, Role::kSharedGate}));
  streams.teacher.run_feed_forward(layer);
  layer.release();
  work.steering = router_sensitivity(streams.source, layer.layer() + 1, backend);
  fit_feed_forward(work, input_map);
  if (settings.independent) {
    streams.student = streams.teacher;
  } else {
    streams.student.run_feed_forward(work.student);
  }
  layer.release();
  return work.finish();
}

Quantized calibrate_embedding(const ModelFiles& source, const RoleTarget& target, DType dtype, Backend& backend) {
  InputModel readers(embedding_sensitivity(source, backend));
  return quantize_to({Weights(source, kOutsideLayers).matrix(Role::kEmbedding), target, dtype}, readers, backend);
}

LayerResult calibrate_head(const Weights& ends, const LayerSettings& settings, Streams& streams, Backend& backend) {
  LayerWork work(ends, settings, streams, backend);
  if (ends.config().tied_embeddings) {
    InputModel inputs(normed_hessian(work, Role::kFinalNorm, unweighted_tokens(streams.teacher)), nullptr,
                      kTiedDamping);
    work.quantize(Role::kEmbedding, 0, inputs);
  } else {
    work.result_of(Role::kEmbedding) = {};
    fit_norm_readers(work, Role::kFinalNorm, {Role::kHead});
  }
  return work.finish();
}

}  // namespace bitsmith
