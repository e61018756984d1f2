#include "plan/sensitivity.h"

#include <algorithm>
#include <deque>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/progress.h"
#include "base/system.h"
#include "calibrate/probe.h"
#include "corpus/calibration_text.h"
#include "eval/head_scores.h"
#include "eval/passages.h"
#include "eval/statistics.h"
#include "plan/probe_budget.h"
#include "plan/probe_groups.h"
#include "plan/trial_quantizer.h"

namespace bitsmith {

namespace {

// Σ |moved − exact|² / |exact|² over the rows. Norms divide each row by its length, so that is what later layers see.
double relative_movement(const LayerSweep& exact, const LayerSweep& moved, const Branch& branch) {
  double sum = 0;
  RowBuffer buffer, other_buffer;
  exact.for_each_chunk([&](int64_t first, ConstRows rows) {
    const auto output_of = [&](const LayerSweep& sweep, RowBuffer& spare) {
      if (!branch.pairing || branch.pairing->norm) return sweep.hidden().read(first, rows.rows, spare);
      return sweep.carried().read(first, rows.rows, spare).slice_cols(branch.pairing->column, rows.cols);
    };
    if (branch.pairing) rows = output_of(exact, buffer);
    const ConstRows others = output_of(moved, other_buffer);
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

Weights with_trial(Weights weights, const TensorInfo& tensor, const std::vector<AffineMatrix>& matrices) {
  std::vector<MatrixView> views;
  views.reserve(matrices.size());
  for (const AffineMatrix& matrix : matrices) views.push_back(matrix.view());
  if (tensor.layer == kOutsideLayers && tensor.slot == kEmbeddingSlot && weights.config().tied_embeddings)
    weights.replace(kHeadSlot, views);
  weights.replace(tensor.slot, std::move(views));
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
        outer_(source, kOutsideLayers),
        movements_(trials.size(), 1.0),
        errors_(trials.size()) {
    probe_of_ = assign_probes(trials, max_probes);
    probes_.resize(std::ranges::max(probe_of_) + 1);
    const ProbeBudget budget = budget_probes(source, trials,
                                             {static_cast<int>(probes_.size()), token_count(text.scored),
                                              token_count(text.fitted), max_memory, backend.pool().size()});
    options_ = budget.probe;
    if (trials.front().method == Method::kCalibrated) {
      calibrated_.emplace(source, text.fitted, backend, budget.fitting, budget.experts_in_parallel);
    }
  }

  Measurements run() {
    const int layers = source_.config().layer_count();
    LayerSweep teacher(backend_, outer_, passages_.inputs(), options_);
    outer_.release();
    {
      // The probes start one after another, so the work of a layer grows with its index.
      Progress progress("Measuring sensitivity", int64_t{layers} * (layers + 1) / 2);
      for (int index = 0; index < layers; ++index) {
        const Weights layer(source_, index);
        const MatricesBySlot quantized = quantize(layer);
        for (int branch = 0; branch < std::ssize(layer.layer().branches); ++branch)
          advance(teacher, layer, branch, quantized);
        layer.release();
        return_freed_memory();
        progress.advance(index + 1);
      }
    }
    return share_out(score(teacher));
  }

 private:
  MatricesBySlot quantize(const Weights& weights) {
    const Layer& layer = weights.layer();
    MatricesBySlot quantized(layer.tensors.size());
    SpecsBySlot specs(layer.tensors.size());
    for (size_t t = 0; t < trials_.size(); ++t) {
      const TensorChoice& trial = trials_[t];
      if (trial.tensor.layer != layer.index) continue;
      const Slot slot = trial.tensor.slot;
      specs[slot] = trial.spec;
      errors_[t] = measure_error_ratios(weights.stack(slot), trial, backend_);
      if (!calibrated_) quantized[slot] = quantize_for_trial(weights.stack(slot), trial, backend_);
      if (layer.index == kOutsideLayers) weights.release();
    }
    if (calibrated_) quantized = calibrated_->next(weights, specs, trials_.front().type);
    return quantized;
  }

  void advance(LayerSweep& teacher, const Weights& layer, int index, const MatricesBySlot& quantized) {
    const Branch& branch = layer.layer().branches[index];
    const LayerSweep before = teacher;
    const Routes& routes = routes_.emplace_back(teacher.run_branch_and_record(branch, layer));
    std::vector<bool> advanced(probes_.size());
    for (size_t t = 0; t < trials_.size(); ++t) {
      const TensorInfo& tensor = trials_[t].tensor;
      if (tensor.layer != layer.layer().index || tensor.branch != index) continue;
      const Weights swapped = with_trial(layer, tensor, quantized[tensor.slot]);
      LayerSweep alone = before;
      alone.run_branch(branch, swapped, routes);
      movements_[t] = relative_movement(teacher, alone, branch);
      std::optional<LayerSweep>& probe = probes_[probe_of_[t]];
      if (probe) {
        probe->run_branch(branch, swapped, routes);
      } else {
        probe = std::move(alone);
      }
      advanced[probe_of_[t]] = true;
    }
    for (size_t p = 0; p < probes_.size(); ++p) {
      if (probes_[p] && !advanced[p]) probes_[p]->run_branch(branch, layer, routes);
    }
  }

  // Calibration reaches the embedding last, so its probe has a pass of its own.
  LayerSweep sweep_from(const Weights& outer) {
    LayerSweep sweep(backend_, outer, passages_.inputs(), options_);
    auto routes = routes_.begin();
    for (int index = 0; index < source_.config().layer_count(); ++index) {
      const Weights layer(source_, index);
      for (const Branch& branch : layer.layer().branches) sweep.run_branch(branch, layer, *routes++);
      layer.release();
    }
    return sweep;
  }

  // The KL of each probe.
  std::vector<double> score(const LayerSweep& teacher) {
    const MatricesBySlot quantized = quantize(outer_);
    outer_.release();
    calibrated_.reset();
    return_freed_memory();
    std::vector<HeadInput> heads(probes_.size() + 1, {source_.folder().string(), outer_.matrix(kHeadSlot)});
    for (size_t t = 0; t < trials_.size(); ++t) {
      const TensorInfo& tensor = trials_[t].tensor;
      if (tensor.layer != kOutsideLayers) continue;
      const Weights swapped = with_trial(outer_, tensor, quantized[tensor.slot]);
      probes_[probe_of_[t]] = tensor.slot == kHeadSlot ? teacher : sweep_from(swapped);
      HeadInput& head = heads[probe_of_[t] + 1];
      head.head = swapped.matrix(kHeadSlot);
      head.mapped = false;
    }
    for (HeadInput& head : heads) head.cap = source_.config().logit_cap;
    std::deque<RowStore> rows;
    heads[0].rows = &rows.emplace_back(passages_.scored_rows(teacher, outer_, options_));
    for (size_t p = 0; p < probes_.size(); ++p) {
      heads[p + 1].rows = &rows.emplace_back(passages_.scored_rows(std::move(probes_[p].value()), outer_, options_));
    }
    const auto scores = score_heads(backend_, heads, passages_.targets());
    std::vector<double> kl(probes_.size());
    for (size_t p = 0; p < kl.size(); ++p) kl[p] = winsorized_kl(scores[p + 1]);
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
  Weights outer_;
  SweepOptions options_;
  std::optional<CalibratedProbe> calibrated_;
  std::vector<std::optional<LayerSweep>> probes_;  // none until its first tensor is reached
  std::vector<Routes> routes_;                     // the teacher's, for each branch so far
  // For each trial.
  std::vector<int> probe_of_;
  std::vector<double> movements_;
  std::vector<std::vector<SpecError>> errors_;
};

}  // namespace

double winsorized_kl(std::span<const TokenScore> scores) {
  constexpr double kKept = 0.95;
  std::vector<double> kl;
  for (const TokenScore& score : scores) kl.push_back(score.kl);
  std::ranges::sort(kl);
  const double cap = quantile(kl, kKept);
  double sum = 0;
  for (const double value : kl) sum += std::min(value, cap);
  return sum / static_cast<double>(kl.size());
}

Measurements measure_sensitivity(const ModelFiles& source, std::span<const TensorChoice> trials, const ProbeText& text,
                                 int max_probes, Backend& backend, int64_t max_memory) {
  BITSMITH_CHECK(!trials.empty() && !text.scored.empty());
  return SensitivityRun(source, trials, text, max_probes, backend, max_memory).run();
}

}  // namespace bitsmith
