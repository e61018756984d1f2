#include "plan/probes.h"

#include <algorithm>
#include <utility>

#include "calibrate/rounded_branch.h"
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

}  // namespace

std::vector<size_t> trials_in(std::span<const TensorChoice> trials, const Weights& weights) {
  std::vector<size_t> found;
  for (size_t t = 0; t < trials.size(); ++t) {
    if (trials[t].tensor.layer == weights.layer().index) found.push_back(t);
  }
  return found;
}

Probes::Probes(std::span<const TensorChoice> all_trials, std::vector<int> probe_of_trial, LayerSweep start,
               Backend& device)
    : trials(all_trials),
      probe_of(std::move(probe_of_trial)),
      movements(trials.size(), 1.0),
      teacher(std::move(start)),
      sweeps(std::ranges::max(probe_of) + 1),
      backend(device) {
  for (size_t p = backend.team().rank(); p < sweeps.size(); p += backend.team().size()) own_probes_.push_back(p);
}

void Probes::gather() {
  backend.team().exchange(std::ssize(sweeps), [&](int64_t p, Parcel& parcel) {
    bool started = sweeps[p].has_value();
    parcel.value(started);
    if (!started) return;
    (sweeps[p] ? *sweeps[p] : sweeps[p].emplace(teacher)).carry(parcel);
    for (size_t t = 0; t < trials.size(); ++t) {
      if (probe_of[t] == p) parcel.value(movements[t]);
    }
  });
}

MatricesBySlot Probes::quantize(const Weights& weights, Slot only) const {
  MatricesBySlot quantized(weights.layer().tensors.size());
  for (const size_t t : trials_in(trials, weights)) {
    const Slot slot = trials[t].tensor.slot;
    if (trials[t].tensor.streamed) continue;
    if (only == kNoSlot || only == slot) quantized[slot] = quantize_for_trial(weights.stack(slot), trials[t], backend);
    if (weights.layer().index == kOutsideLayers) weights.release();
  }
  return quantized;
}

void Probes::start_embedding_probes(const Weights& outer, const Passages& passages, const SweepOptions& options) {
  for (const size_t t : trials_in(trials, outer)) {
    const Slot slot = trials[t].tensor.slot;
    if (slot == kHeadSlot || !backend.team().owns(probe_of[t])) continue;
    MatricesBySlot quantized;
    backend.team().apart([&] { quantized = quantize(outer, slot); });
    Weights swapped = outer;
    swapped.replace(slot, views_of(quantized[slot]));
    sweeps[probe_of[t]].emplace(backend, swapped, passages.inputs(), options);
  }
}

void Probes::run_layer(const Weights& layer, FunctionRef<void(const Branch&, const Routes&)> follow) {
  const MatricesBySlot quantized = quantize(layer);
  const auto held = layer.hold(backend);
  for (int index = 0; index < std::ssize(layer.layer().branches); ++index) {
    backend.team().apart([&] { run_own(layer, index, quantized, follow); });
  }
}

void Probes::run_own(const Weights& layer, int branch_index, const MatricesBySlot& quantized,
                     FunctionRef<void(const Branch&, const Routes&)> follow) {
  const Branch& branch = layer.layer().branches[branch_index];
  const LayerSweep before = teacher;
  const Routes routes = teacher.run_branch_and_record(branch, layer);
  follow(branch, routes);
  for (const size_t p : own_probes_) {
    std::vector<size_t> own = trials_in(trials, layer);
    std::erase_if(
        own, [&](size_t t) { return std::cmp_not_equal(probe_of[t], p) || trials[t].tensor.branch != branch_index; });
    Weights swapped = layer;
    for (const size_t t : own) {
      const TensorChoice& trial = trials[t];
      if (trial.tensor.streamed) {
        swapped.set_rounding(trial.tensor.slot, row_rounding(trial.spec.value(), trial.type, trial.method));
      } else {
        swapped.replace(trial.tensor.slot, views_of(quantized[trial.tensor.slot]));
      }
    }
    const auto held = swapped.hold(backend);
    const auto run = [&](LayerSweep& sweep) {
      sweep.run_branch(branch, swapped, routes);
      if (trials.front().method == Method::kCalibrated) copy_first_rows(teacher, sweep);
    };
    if (sweeps[p]) run(*sweeps[p]);
    if (own.empty()) continue;
    LayerSweep alone = before;
    run(alone);
    const double movement = relative_movement(teacher, alone, branch);
    for (const size_t t : own) movements[t] = movement;
    if (!sweeps[p]) sweeps[p] = std::move(alone);
  }
}

}  // namespace bitsmith
