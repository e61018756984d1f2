#include "calibrate/probe.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "calibrate/attention_heads.h"
#include "calibrate/block_fit.h"
#include "calibrate/expert_samples.h"
#include "calibrate/rounded_branch.h"
#include "calibrate/split_inputs.h"
#include "quant/exact_grid.h"
#include "quant/gptq.h"

namespace bitsmith {

namespace {

constexpr int64_t kSampledRows = 32;

class ErrorSampler {
 public:
  explicit ErrorSampler(LayerWork& work)
      : work_(work),
        calibrated_(work.settings.targets.size()),
        plain_(calibrated_.size()),
        head_gains_(calibrated_.size(), 1) {}

  void add_branch(const Branch& branch) {
    const TokenSample tokens = every_token(inverse_row_energies(work_.streams.teacher, work_.backend.pool()));
    const MixtureOfExperts* mixture = branch.block->as_mixture();
    if (mixture == nullptr) return add_block({branch, tokens});
    const SplitInputs all_tokens = split_inputs({work_, branch.inlet}, tokens);
    const Hessian* prior = &all_tokens.fitted();
    const ExpertSamples samples = sample_experts(work_, branch, tokens);
    std::vector<int64_t> pilots = pilot_experts(samples);
    Team& team = work_.backend.team();
    team.broadcast([&](Parcel& parcel) { parcel.list(pilots); });
    std::vector<ErrorSampler> each(pilots.size(), ErrorSampler(work_));
    const auto sample_pilot = [&](int64_t i) {
      each[i].add_block({samples.branch, samples.routed[pilots[i]], pilots[i], mixture->has_latent() ? nullptr : prior,
                         nullptr, samples.rows()});
    };
    team.share(std::ssize(pilots), sample_pilot, [&](int64_t i, Parcel& parcel) { each[i].carry(parcel); });
    for (const ErrorSampler& pilot : each) add_sums(pilot);
    if (mixture->shared()) add_block({{branch.inlet, mixture->shared()}, samples.shared, 0, prior});
  }

  SplitInputs split_inputs(const InletRows& rows, const TokenSample& sample) const {
    SplitInputs inputs(rows.width(), sample.size());
    rows.observe(sample, [&](ConstRows x, std::span<const float> weights) { inputs.add(x, weights, work_.backend); });
    return inputs;
  }

  // All of `slots` have the same input.
  void add(std::span<const Slot> slots, int64_t index, const SplitInputs& inputs, const Hessian* prior) {
    if (!inputs.fitted().informative()) return;
    Backend& backend = work_.backend;
    const RowBuffer estimate = inputs.fitted().estimate(kCalibrationShrinkage, prior, backend.pool());
    std::map<int, ErrorFeedback> feedbacks;
    for (const Slot slot : slots) {
      const std::optional<AffineSpec>& probed = work_.target(slot).spec;
      if (!probed) continue;
      const RowBuffer rows = sample_rows(work_.source.stack(slot).subspan(index, 1), kSampledRows, backend);
      const DType type = work_.settings.dtype;
      plain_[slot] += output_error(rows, quantize_matrix(rows, *probed, type, Method::kSearch).matrix, inputs);
      std::vector<SpecError>& errors = calibrated_[slot];
      if (errors.empty()) {
        for (const AffineSpec spec : specs_that_fit(rows.cols())) errors.push_back({spec});
      }
      for (const SpecError& error : errors) {
        const int group = error.spec.group;
        if (!feedbacks.contains(group)) feedbacks.try_emplace(group, HessianFactor(estimate, group, backend), backend);
      }
      backend.pool().parallel_for(std::ssize(errors), [&](int64_t e, int) {
        const AffineSpec spec = errors[e].spec;
        const AffineMatrix quantized = lies_on_grid(rows, spec)
                                           ? quantize_matrix(rows, spec, type, Method::kSearch).matrix
                                           : gptq(rows, spec.bits, type, feedbacks.at(spec.group), backend);
        errors[e].ratio += output_error(rows, quantized, inputs);
      });
    }
  }

  std::vector<std::vector<SpecError>> take_ratios() {
    for (size_t slot = 0; slot < plain_.size(); ++slot) {
      for (SpecError& error : calibrated_[slot]) error.ratio *= head_gains_[slot] / plain_[slot];
      // Weights that the probe stores exactly, or that are not finite, say nothing.
      const auto is_usable = [&](const SpecError& error) {
        return std::isnormal(error.ratio) ||
               (error.ratio == 0 && error.spec != work_.target(static_cast<Slot>(slot)).spec);
      };
      if (!std::ranges::all_of(calibrated_[slot], is_usable)) calibrated_[slot].clear();
    }
    return std::move(calibrated_);
  }

 private:
  void carry(Parcel& parcel) {
    for (std::vector<SpecError>& errors : calibrated_) parcel.list(errors);
    parcel.list(plain_);
  }

  void add_sums(const ErrorSampler& other) {
    for (size_t slot = 0; slot < plain_.size(); ++slot) {
      plain_[slot] += other.plain_[slot];
      for (size_t e = 0; e < other.calibrated_[slot].size(); ++e) {
        if (e == calibrated_[slot].size()) calibrated_[slot].push_back({other.calibrated_[slot][e].spec});
        calibrated_[slot][e].ratio += other.calibrated_[slot][e].ratio;
      }
    }
  }

  void add_block(const BlockJob& job) {
    const Block& block = *job.branch.block;
    if (work_.calibrates_any(block.input_projections())) {
      add(block.input_projections(), job.index, split_inputs({work_, job.branch.inlet, job.rows}, job.sample),
          job.layer_hessian);
    }
    const auto heads = attention_heads(work_, job.branch, job.sample);
    for (const Slot slot : block.input_projections()) {
      head_gains_[slot] = head_feedback_gain(heads[slot], work_.source.matrix(slot).rows);
    }
    const Slot output = block.output_projection();
    if (output == kNoSlot || !work_.target(output).spec) return;
    SplitInputs inputs(work_.source.matrix(output).cols, job.sample.size());
    observe_output_inputs(work_, job,
                          [&](ConstRows x, std::span<const float> weights) { inputs.add(x, weights, work_.backend); });
    add({&output, 1}, job.index, inputs, nullptr);
  }

  double output_error(ConstRows rows, const AffineMatrix& quantized, const SplitInputs& inputs) const {
    RowBuffer errors(rows.rows, rows.cols), outputs(rows.rows, inputs.held_out().cols);
    work_.backend.decode(quantized.view(), 0, errors);
    subtract_rows(errors, rows, errors, work_.backend.pool());
    work_.backend.gemm(errors, inputs.held_out(), outputs, {.rounding = Activations::kBf16});
    double sum = 0;
    for (int64_t row = 0; row < rows.rows; ++row) {
      for (const double value : outputs.view().row(row)) sum += value * value;
    }
    return sum;
  }

  LayerWork& work_;
  // Sums of squared errors, by slot.
  std::vector<std::vector<SpecError>> calibrated_;
  std::vector<double> plain_;
  std::vector<double> head_gains_;  // the sampled rows are rounded each by itself
};

}  // namespace

std::vector<AffineSpec> specs_that_fit(int64_t cols) {
  std::vector<AffineSpec> specs;
  for (const int bits : kAffineBits) {
    for (const int group : kAffineGroups) {
      if (cols % group == 0) specs.push_back({bits, group});
    }
  }
  return specs;
}

CalibrationProbe::CalibrationProbe(const ModelFiles& source, std::span<const Sequence> text, Backend& backend,
                                   const SweepOptions& options)
    : backend_(backend), sweep_(backend, Weights(source, kOutsideLayers), text, options) {}

std::vector<std::vector<SpecError>> CalibrationProbe::next(const Weights& weights, const LayerSettings& settings) {
  Streams streams{sweep_, std::move(sweep_)};
  LayerWork work(weights, settings, streams, backend_);
  ErrorSampler sampler(work);
  for (int index = 0; index < std::ssize(weights.layer().branches); ++index) {
    const Branch& branch = weights.layer().branches[index];
    const RoundedBranch rounded(weights, index, streams.teacher.activations(), backend_);
    streams.teacher.run_branch(branch, rounded.weights());
    work.student = rounded.weights();
    const auto is_probed = [&](const TensorInfo& tensor) {
      return tensor.branch == index && work.target(tensor.slot).spec;
    };
    if (std::ranges::any_of(weights.layer().tensors, is_probed)) sampler.add_branch(branch);
    work.student = weights;
    streams.student = streams.teacher;
  }
  const Slot head = weights.config().tied_embeddings ? kEmbeddingSlot : kHeadSlot;
  if (weights.layer().index == kOutsideLayers && work.target(head).spec) {
    sampler.add({&head, 1}, 0,
                sampler.split_inputs({work, weights.config().final_norm}, unweighted_tokens(streams.teacher)), nullptr);
  }
  sweep_ = std::move(streams.teacher);
  return sampler.take_ratios();
}

}  // namespace bitsmith
