#include "plan/sensitivity.h"

#include <algorithm>
#include <deque>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/log.h"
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

// Every later token attends to a sequence's first, whose row is huge, so a plain search's error there can cost as much
// as on all other tokens. Calibration meets such a row in every piece, and leaves next to none of that.
void copy_first_rows(const LayerSweep& from, LayerSweep& to) {
  RowBuffer buffer;
  for (int64_t sequence = 0; sequence < from.sequence_count(); ++sequence) {
    const int64_t row = from.first_row(sequence);
    to.hidden().write(row, from.hidden().read(row, 1, buffer));
  }
}

using MatricesBySlot = std::vector<std::vector<AffineMatrix>>;

void swap_in(Weights& weights, const TensorInfo& tensor, const MatricesBySlot& quantized) {
  std::vector<MatrixView> views;
  for (const AffineMatrix& matrix : quantized[tensor.slot]) views.push_back(matrix.view());
  if (tensor.layer == kOutsideLayers && tensor.slot == kEmbeddingSlot && weights.config().tied_embeddings)
    weights.replace(kHeadSlot, views);
  weights.replace(tensor.slot, std::move(views));
}

// The first tokens of a text are unlike the rest: little can be known yet, and attention parks on them.
Passages probe_passages(std::span<const Sequence> text) {
  Passages passages;
  for (const Sequence& sequence : text) passages.add(sequence, std::ssize(sequence) / 8);
  return passages;
}

class SensitivityRun {
 public:
  SensitivityRun(const ModelFiles& source, std::span<const TensorChoice> trials, const ProbeText& text,
                 const ProbeOptions& options, Backend& backend)
      : source_(source),
        trials_(trials),
        backend_(backend),
        state_(options.state),
        passages_(probe_passages(text.scored)),
        outer_(source, kOutsideLayers),
        probe_of_(assign_probes(trials, options.max_probes)),
        probes_(std::ranges::max(probe_of_) + 1),
        budget_(budget_probes(source, trials,
                              {static_cast<int>(probes_.size()), token_count(text.scored), token_count(text.fitted),
                               options.max_memory, backend.pool().size()})),
        teacher_(backend, outer_, passages_.inputs(), budget_.probe),
        movements_(trials.size(), 1.0),
        gains_(trials.size(), 1.0),
        ratios_(trials.size()) {
    if (trials.front().method == Method::kCalibrated)
      calibration_.emplace(source, text.fitted, backend, budget_.fitting);
    if (backend.has_bf16_products()) {
      SweepOptions in_floats = budget_.probe;
      in_floats.activations = Activations::kFloat;
      exact_.emplace(backend, outer_, passages_.inputs(), in_floats);
    }
    outer_.release();
  }

  // The number of layers that an earlier run finished. If its rows are lost there is none, and this run is spoilt.
  std::optional<int> resume() {
    const std::optional<Json> record = state_.load_record();
    if (!record) return 0;
    for (const size_t p : record->at("started")) probes_[p] = teacher_;
    record->at("movements").get_to(movements_);
    record->at("gains").get_to(gains_);
    record->at("ratios").get_to(ratios_);
    if (state_.load_rows(stores())) return record->at("layers").get<int>();
    state_.clear();
    return std::nullopt;
  }

  Measurements run(int finished) {
    const int layers = source_.config().layer_count();
    if (finished > 0) note("Resuming the measurements after layer {} of {}", finished, layers);
    if (finished == 0) start_embedding_probes();
    {
      // The probes start one after another, so the work of a layer grows with its index.
      const auto work_before = [&](int64_t index) { return index * (layers + index) / 2; };
      Progress progress("Measuring sensitivity", work_before(layers), work_before(finished));
      for (int index = finished; index < layers; ++index) {
        const Weights layer(source_, index);
        measure_gains(layer);
        const MatricesBySlot quantized = quantize(layer);
        for (int branch = 0; branch < std::ssize(layer.layer().branches); ++branch) advance(layer, branch, quantized);
        layer.release();
        save(index + 1);
        return_freed_memory();
        progress.advance(work_before(index + 1) - work_before(index));
      }
    }
    measure_gains(outer_);
    calibration_.reset();
    Measurements measurements = share_out(score());
    state_.clear();
    return measurements;
  }

 private:
  std::vector<RowStore*> stores() {
    std::vector<RowStore*> stores;
    const auto add = [&](LayerSweep& sweep) {
      stores.push_back(&sweep.hidden());
      if (sweep.carried().cols() > 0) stores.push_back(&sweep.carried());
    };
    add(teacher_);
    if (exact_) add(*exact_);
    if (calibration_) add(calibration_->sweep());
    for (std::optional<LayerSweep>& probe : probes_) {
      if (probe) add(*probe);
    }
    return stores;
  }

  void save(int layers) {
    Json record{{"started", Json::array()}, {"movements", movements_}, {"gains", gains_}, {"ratios", ratios_}};
    for (size_t p = 0; p < probes_.size(); ++p) {
      if (probes_[p]) record["started"].push_back(p);
    }
    state_.save(layers, std::move(record), stores());
  }

  std::vector<size_t> trials_in(const Weights& weights) const {
    std::vector<size_t> found;
    for (size_t t = 0; t < trials_.size(); ++t) {
      if (trials_[t].tensor.layer == weights.layer().index) found.push_back(t);
    }
    return found;
  }

  // Of one slot, or of all.
  MatricesBySlot quantize(const Weights& weights, Slot only = kNoSlot) {
    MatricesBySlot quantized(weights.layer().tensors.size());
    for (const size_t t : trials_in(weights)) {
      const Slot slot = trials_[t].tensor.slot;
      if (only == kNoSlot || only == slot)
        quantized[slot] = quantize_for_trial(weights.stack(slot), trials_[t], backend_);
      if (weights.layer().index == kOutsideLayers) weights.release();
    }
    return quantized;
  }

  void measure_gains(const Weights& weights) {
    if (!calibration_) return;
    LayerSettings settings{std::vector<TensorTarget>(weights.layer().tensors.size()), trials_.front().type};
    for (const size_t t : trials_in(weights)) settings.targets[trials_[t].tensor.slot].spec = trials_[t].spec;
    const auto by_slot = calibration_->next(weights, settings);
    for (const size_t t : trials_in(weights)) {
      const std::vector<SpecError>& errors = by_slot[trials_[t].tensor.slot];
      if (errors.empty()) continue;
      const double probed = std::ranges::find(errors, trials_[t].spec.value(), &SpecError::spec)->ratio;
      gains_[t] = std::min(probed, 1.0);
      for (const SpecError& error : errors) ratios_[t].push_back(error.ratio / probed);
    }
  }

  void start_embedding_probes() {
    for (const size_t t : trials_in(outer_)) {
      if (trials_[t].tensor.slot == kHeadSlot) continue;
      const MatricesBySlot quantized = quantize(outer_, trials_[t].tensor.slot);
      Weights swapped = outer_;
      swap_in(swapped, trials_[t].tensor, quantized);
      probes_[probe_of_[t]].emplace(backend_, swapped, passages_.inputs(), budget_.probe);
    }
  }

  void advance(const Weights& layer, int index, const MatricesBySlot& quantized) {
    const Branch& branch = layer.layer().branches[index];
    const LayerSweep before = teacher_;
    const Routes routes = teacher_.run_branch_and_record(branch, layer);
    if (exact_) exact_->run_branch(branch, layer, routes);
    for (size_t p = 0; p < probes_.size(); ++p) {
      std::vector<size_t> own = trials_in(layer);
      std::erase_if(own,
                    [&](size_t t) { return std::cmp_not_equal(probe_of_[t], p) || trials_[t].tensor.branch != index; });
      Weights swapped = layer;
      for (const size_t t : own) swap_in(swapped, trials_[t].tensor, quantized);
      std::optional<LayerSweep>& probe = probes_[p];
      const auto run = [&](LayerSweep& sweep) {
        sweep.run_branch(branch, swapped, routes);
        if (calibration_) copy_first_rows(teacher_, sweep);
      };
      if (probe) run(*probe);
      if (own.empty()) continue;
      LayerSweep alone = before;
      run(alone);
      const double movement = relative_movement(teacher_, alone, branch);
      for (const size_t t : own) movements_[t] = movement;
      if (!probe) probe = std::move(alone);
    }
  }

  // The KL of each probe.
  std::vector<double> score() {
    const Slot head_slot = source_.config().tied_embeddings ? kEmbeddingSlot : kHeadSlot;
    const MatricesBySlot quantized = quantize(outer_, head_slot);
    return_freed_memory();
    std::vector<HeadInput> heads(probes_.size() + 1, {source_.folder().string(), outer_.matrix(kHeadSlot), nullptr,
                                                      true, budget_.probe.activations});
    std::optional<size_t> tied;
    for (const size_t t : trials_in(outer_)) {
      if (trials_[t].tensor.slot != head_slot) continue;
      if (calibration_ && head_slot == kEmbeddingSlot) tied = t;
      Weights swapped = outer_;
      swap_in(swapped, trials_[t].tensor, quantized);
      if (!probes_[probe_of_[t]]) probes_[probe_of_[t]] = teacher_;
      HeadInput& head = heads[probe_of_[t] + 1];
      head.head = swapped.matrix(kHeadSlot);
      head.mapped = false;
    }
    for (HeadInput& head : heads) head.cap = source_.config().logit_cap;
    std::deque<RowStore> rows;
    heads[0].rows = &rows.emplace_back(passages_.scored_rows(teacher_, outer_, budget_.probe));
    for (size_t p = 0; p < probes_.size(); ++p) {
      heads[p + 1].rows =
          &rows.emplace_back(passages_.scored_rows(std::move(probes_[p].value()), outer_, budget_.probe));
    }
    if (tied) {
      HeadInput head_alone = heads[probe_of_[*tied] + 1];
      head_alone.rows = heads[0].rows;
      heads.push_back(head_alone);
    }
    if (exact_) {
      heads.insert(heads.begin(), heads.front());
      heads.front().rows = &rows.emplace_back(passages_.scored_rows(*exact_, outer_, budget_.probe));
      heads.front().activations = Activations::kFloat;
    }
    const auto scores = score_heads(backend_, heads, passages_.targets());
    const size_t null = exact_ ? 1 : 0;
    const double floor = winsorized_kl(scores[null]);
    // A difference that is this small beside the floor is noise.
    const auto above_floor = [&](size_t head) {
      return std::max(winsorized_kl(scores[null + head]) - floor, floor / 16);
    };
    std::vector<double> kl(probes_.size());
    for (size_t p = 0; p < kl.size(); ++p) kl[p] = above_floor(p + 1);
    // GPTQ helps a tied embedding only in its part as the head.
    if (tied && kl[probe_of_[*tied]] > 0) {
      gains_[*tied] = 1 - (1 - gains_[*tied]) * std::min(above_floor(kl.size() + 1) / kl[probe_of_[*tied]], 1.0);
    }
    return kl;
  }

  Measurements share_out(const std::vector<double>& kl) const {
    std::vector<double> totals(kl.size());
    for (size_t t = 0; t < trials_.size(); ++t) totals[probe_of_[t]] += movements_[t];
    Measurements measurements{trials_.front().spec.value().bits, static_cast<int>(kl.size()),
                              std::ssize(passages_.targets())};
    for (size_t t = 0; t < trials_.size(); ++t) {
      const TensorInfo& tensor = trials_[t].tensor;
      const double share = movements_[t] > 0 ? movements_[t] / totals[probe_of_[t]] : 0;
      std::vector<SpecError> errors = measure_error_ratios(source_.matrices(tensor), trials_[t], backend_);
      for (size_t e = 0; e < ratios_[t].size(); ++e) errors[e].ratio = ratios_[t][e];
      measurements.tensors.push_back({tensor.name, kl[probe_of_[t]] * share * gains_[t], std::move(errors)});
      source_.release();
    }
    return measurements;
  }

  const ModelFiles& source_;
  std::span<const TensorChoice> trials_;
  Backend& backend_;
  ProbeState state_;
  Passages passages_;
  Weights outer_;
  std::vector<int> probe_of_;                      // for each trial
  std::vector<std::optional<LayerSweep>> probes_;  // none until its first tensor is reached
  ProbeBudget budget_;
  LayerSweep teacher_;
  // Products in bf16 put one floor under every probe. The teacher in floats shows it, so that it can be taken off.
  std::optional<LayerSweep> exact_;
  std::optional<CalibrationProbe> calibration_;
  // For each trial. A gain is calibration's error over the search's, and its ratios follow specs_that_fit.
  std::vector<double> movements_, gains_;
  std::vector<std::vector<double>> ratios_;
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
                                 const ProbeOptions& options, Backend& backend) {
  BITSMITH_CHECK(!trials.empty() && !text.scored.empty());
  {
    SensitivityRun run(source, trials, text, options, backend);
    if (const std::optional<int> finished = run.resume()) return run.run(*finished);
  }
  note("Part of the saved measurements is gone; starting again");
  return SensitivityRun(source, trials, text, options, backend).run(0);
}

}  // namespace bitsmith
