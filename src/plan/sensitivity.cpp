#include "plan/sensitivity.h"

#include <algorithm>
#include <deque>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/progress.h"
#include "base/system.h"
#include "calibrate/budget.h"
#include "calibrate/probe.h"
#include "corpus/calibration_text.h"
#include "eval/head_scores.h"
#include "eval/passages.h"
#include "plan/probe_groups.h"
#include "plan/trial_quantizer.h"

namespace bitsmith {

namespace {

struct ProbeBudget {
  int64_t rows = int64_t{1} << 30;  // for all the probes' hidden rows together; past it they go to disk
  SweepOptions fitting;
  bool experts_in_parallel = true;
  bool tight = false;  // no room for a second full-sized scratch
};

// A layer's needs come first. Those of calibrating it are an upper bound for the other methods too.
ProbeBudget plan_probe_budget(const ModelFiles& source, std::span<const Sequence> fitted, int64_t max_memory,
                              int threads) {
  ProbeBudget budget;
  if (max_memory == 0) return budget;
  const auto as_probed = [](const TensorInfo&) { return RoleTarget{.spec = AffineSpec{4, 64}}; };
  const CalibrationBudget layer = plan_budget(
      source, {.target_of = as_probed, .max_memory = fitted.empty() ? 0 : max_memory}, token_count(fitted), threads);
  const int64_t spare = std::max<int64_t>(max_memory - layer.estimate.memory_bytes, 0);
  budget.tight = spare / 2 < budget.rows;
  budget.rows = std::min(spare / 2, budget.rows);
  budget.fitting.max_memory = layer.teacher.max_memory + layer.student.max_memory;
  budget.experts_in_parallel = layer.experts_in_parallel;
  return budget;
}

int64_t longest_length(std::span<const Sequence> text) {
  return std::ssize(*std::ranges::max_element(text, {}, [](const Sequence& sequence) { return sequence.size(); }));
}

enum class Half { kMixer, kFeedForward };

Half half_of(const TensorInfo& tensor) {
  const bool mixes = tensor.tensor_class == TensorClass::kAttention || tensor.tensor_class == TensorClass::kDeltaNet;
  return mixes ? Half::kMixer : Half::kFeedForward;
}

void run_half(LayerSweep& sweep, const Weights& layer, Half half) {
  half == Half::kMixer ? sweep.run_mixer(layer) : sweep.run_feed_forward(layer);
}

// Σ |moved − exact|² / |exact|² over the rows. Norms divide each row by its length, so that is what later layers see.
double relative_movement(const LayerSweep& exact, const LayerSweep& moved) {
  double sum = 0;
  RowBuffer buffer;
  exact.for_each_chunk([&](int64_t first, ConstRows rows) {
    const ConstRows others = moved.hidden().read(first, rows.rows, buffer);
    for (int64_t r = 0; r < rows.rows; ++r) {
      double distance = 0;
      double length = 0;
      for (int64_t c = 0; c < rows.cols; ++c) {
        const double value = rows[r][c];
        distance += (others[r][c] - value) * (others[r][c] - value);
        length += value * value;
      }
      if (length > 0) sum += distance / length;
    }
  });
  return sum;
}

Weights with_trial(Weights weights, Role role, const std::vector<AffineMatrix>& matrices) {
  std::vector<MatrixView> views;
  views.reserve(matrices.size());
  for (const AffineMatrix& matrix : matrices) views.push_back(matrix.view());
  if (role == Role::kEmbedding && weights.config().tied_embeddings) weights.replace(Role::kHead, views);
  weights.replace(role, std::move(views));
  return weights;
}

// The first tokens of a text are unlike the rest: little can be known yet, and attention parks on them.
Passages probe_passages(std::span<const Sequence> text) {
  Passages passages;
  for (const Sequence& sequence : text) passages.add(sequence, std::ssize(sequence) / 8);
  return passages;
}

class SensitivityRun {
 public:
  SensitivityRun(const ModelFiles& source, std::span<const TensorChoice> trials, const ProbeText& text, int max_probes,
                 Backend& backend, int64_t max_memory)
      : source_(source),
        trials_(trials),
        backend_(backend),
        passages_(probe_passages(text.scored)),
        ends_(source, kOutsideLayers),
        movements_(trials.size(), 1.0),
        errors_(trials.size()) {
    std::vector<TensorInfo> tensors;
    for (const TensorChoice& trial : trials) tensors.push_back(trial.tensor);
    probe_of_ = assign_probes(tensors, max_probes);
    probes_.resize(std::ranges::max(probe_of_) + 1);
    const bool calibrates = trials.front().method == Method::kCalibrated;
    const ProbeBudget budget = plan_probe_budget(source, calibrates ? text.fitted : std::span<const Sequence>(),
                                                 max_memory, backend.pool().size());
    options_.max_memory = budget.rows / (std::ssize(probes_) + 3);
    // Chunks of whole sequences give the same rows at any size.
    if (budget.tight) options_.chunk_rows = std::min(options_.chunk_rows, longest_length(text.scored));
    if (calibrates) calibrated_.emplace(source, text.fitted, backend, budget.fitting, budget.experts_in_parallel);
  }

  Measurements run() {
    const int layers = source_.config().layer_count();
    LayerSweep teacher(backend_, ends_, passages_.inputs(), options_);
    ends_.release();
    {
      // The probes start one after another, so the work of a layer grows with its index.
      Progress progress("Measuring sensitivity", int64_t{layers} * (layers + 1) / 2);
      for (int index = 0; index < layers; ++index) {
        const Weights layer(source_, index);
        const MatricesByRole quantized = quantize(layer);
        for (const Half half : {Half::kMixer, Half::kFeedForward}) advance(teacher, layer, half, quantized);
        layer.release();
        return_freed_memory();
        progress.advance(index + 1);
      }
    }
    return share_out(score(teacher));
  }

 private:
  MatricesByRole quantize(const Weights& weights) {
    MatricesByRole quantized;
    SpecsByRole specs;
    for (size_t t = 0; t < trials_.size(); ++t) {
      const TensorChoice& trial = trials_[t];
      if (trial.tensor.layer != weights.layer()) continue;
      const auto role = static_cast<size_t>(trial.tensor.role);
      specs[role] = trial.spec;
      errors_[t] = measure_error_ratios(weights.stack(trial.tensor.role), trial, backend_);
      if (!calibrated_) quantized[role] = quantize_for_trial(weights.stack(trial.tensor.role), trial, backend_);
      if (weights.layer() == kOutsideLayers) weights.release();
    }
    if (calibrated_) quantized = calibrated_->next(weights, specs, trials_.front().type);
    return quantized;
  }

  void advance(LayerSweep& teacher, const Weights& layer, Half half, const MatricesByRole& quantized) {
    const LayerSweep before = teacher;
    run_half(teacher, layer, half);
    std::vector<bool> advanced(probes_.size());
    for (size_t t = 0; t < trials_.size(); ++t) {
      const TensorInfo& tensor = trials_[t].tensor;
      if (tensor.layer != layer.layer() || half_of(tensor) != half) continue;
      const Weights swapped = with_trial(layer, tensor.role, quantized[static_cast<size_t>(tensor.role)]);
      LayerSweep alone = before;
      run_half(alone, swapped, half);
      movements_[t] = relative_movement(teacher, alone);
      std::optional<LayerSweep>& probe = probes_[probe_of_[t]];
      if (probe) {
        run_half(*probe, swapped, half);
      } else {
        probe = std::move(alone);
      }
      advanced[probe_of_[t]] = true;
    }
    for (size_t p = 0; p < probes_.size(); ++p) {
      if (probes_[p] && !advanced[p]) run_half(*probes_[p], layer, half);
    }
  }

  // Calibration reaches the embedding last, so its probe has a pass of its own.
  LayerSweep sweep_from(const Weights& ends) {
    LayerSweep sweep(backend_, ends, passages_.inputs(), options_);
    for (int index = 0; index < source_.config().layer_count(); ++index) {
      const Weights layer(source_, index);
      sweep.run_layer(layer);
      layer.release();
    }
    return sweep;
  }

  // The mean KL of each probe.
  std::vector<double> score(const LayerSweep& teacher) {
    const MatricesByRole quantized = quantize(ends_);
    ends_.release();
    calibrated_.reset();
    return_freed_memory();
    std::vector<HeadInput> heads(probes_.size() + 1, {source_.folder().string(), ends_.matrix(Role::kHead)});
    for (size_t t = 0; t < trials_.size(); ++t) {
      const TensorInfo& tensor = trials_[t].tensor;
      if (tensor.layer != kOutsideLayers) continue;
      const Weights swapped = with_trial(ends_, tensor.role, quantized[static_cast<size_t>(tensor.role)]);
      probes_[probe_of_[t]] = tensor.role == Role::kEmbedding ? sweep_from(swapped) : teacher;
      HeadInput& head = heads[probe_of_[t] + 1];
      head.head = swapped.matrix(Role::kHead);
      head.mapped = false;
    }
    std::deque<RowStore> rows;
    heads[0].rows = &rows.emplace_back(passages_.scored_rows(teacher, ends_, options_));
    for (size_t p = 0; p < probes_.size(); ++p) {
      heads[p + 1].rows = &rows.emplace_back(passages_.scored_rows(std::move(probes_[p].value()), ends_, options_));
    }
    const auto scores = score_heads(backend_, heads, passages_.targets());
    std::vector<double> kl(probes_.size());
    for (size_t p = 0; p < kl.size(); ++p) {
      for (const TokenScore& token : scores[p + 1]) kl[p] += token.kl / static_cast<double>(scores[0].size());
    }
    return kl;
  }

  Measurements share_out(const std::vector<double>& kl) const {
    std::vector<double> totals(kl.size());
    for (size_t t = 0; t < trials_.size(); ++t) totals[probe_of_[t]] += movements_[t];
    Measurements measurements{trials_.front().spec.value().bits, static_cast<int>(kl.size()),
                              std::ssize(passages_.targets())};
    for (size_t t = 0; t < trials_.size(); ++t) {
      const double share = movements_[t] > 0 ? movements_[t] / totals[probe_of_[t]] : 0;
      measurements.tensors.push_back({trials_[t].tensor.name, kl[probe_of_[t]] * share, errors_[t]});
    }
    return measurements;
  }

  const ModelFiles& source_;
  std::span<const TensorChoice> trials_;
  Backend& backend_;
  Passages passages_;
  Weights ends_;
  SweepOptions options_;
  std::optional<CalibratedProbe> calibrated_;
  std::vector<std::optional<LayerSweep>> probes_;  // none until its first tensor is reached
  // For each trial.
  std::vector<int> probe_of_;
  std::vector<double> movements_;
  std::vector<std::vector<SpecError>> errors_;
};

}  // namespace

Measurements measure_sensitivity(const ModelFiles& source, std::span<const TensorChoice> trials, const ProbeText& text,
                                 int max_probes, Backend& backend, int64_t max_memory) {
  BITSMITH_CHECK(!trials.empty() && !text.scored.empty());
  return SensitivityRun(source, trials, text, max_probes, backend, max_memory).run();
}

}  // namespace bitsmith
