#include "plan/sensitivity.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/system.h"
#include "corpus/calibration_text.h"
#include "plan/calibration_gains.h"
#include "plan/probe_budget.h"
#include "plan/probe_groups.h"
#include "plan/probe_scores.h"
#include "plan/trial_quantizer.h"
#include "store/saved_rows.h"

namespace bitsmith {

namespace {

// All that passes from one layer to the next.
struct MeasuringState {
  Probes probes;
  CalibrationGains gains;
  std::optional<LayerSweep> exact_teacher = {};
  std::optional<CalibrationProbe> calibration = {};

  std::vector<RowStore*> stores() {
    std::vector<RowStore*> stores;
    const auto add = [&](LayerSweep& sweep) { stores.insert(stores.end(), {&sweep.hidden(), &sweep.carried()}); };
    add(probes.teacher);
    if (exact_teacher) add(*exact_teacher);
    if (calibration) add(calibration->sweep());
    for (std::optional<LayerSweep>& sweep : probes.sweeps) {
      if (sweep) add(*sweep);
    }
    return stores;
  }

  void save(LayerSaver& saver, int layers) {
    if (!saver.is_due()) return;
    probes.gather();
    Json state{{"started", Json::array()},
               {"movements", probes.movements},
               {"gains", gains.gains},
               {"ratios", gains.ratios},
               {"exact", exact_teacher.has_value()}};
    for (size_t p = 0; p < probes.sweeps.size(); ++p) {
      if (probes.sweeps[p]) state["started"].push_back(p);
    }
    saver.save(layers, std::move(state), stores());
  }

  // Returns the number of layers that an earlier run finished.
  int resume(const StepFolder& folder, const Json& state) {
    if (state.is_null()) return 0;
    for (const size_t p : state["started"]) probes.sweeps[p] = probes.teacher;
    state["movements"].get_to(probes.movements);
    state["gains"].get_to(gains.gains);
    state["ratios"].get_to(gains.ratios);
    load_layer(folder, state, stores());
    return state["layers"];
  }
};

void run_layers(MeasuringState& state, const ModelFiles& source, int finished, const StepFolder& folder) {
  const int layers = source.config().layer_count();
  if (finished > 0) note("Resuming the measurements after layer {} of {}", finished, layers);
  // The probes start one after another, so the work of a layer grows with its index.
  const auto work_before = [&](int64_t index) { return index * (layers + index) / 2; };
  Progress progress("Measuring sensitivity", work_before(layers), work_before(finished));
  LayerSaver saver(folder, "probe", state.probes.backend.team());
  for (int index = finished; index < layers; ++index) {
    const Weights layer(source, index);
    if (state.calibration) state.gains.measure(*state.calibration, layer, state.probes.trials);
    state.probes.run_layer(layer, [&](const Branch& branch, const Routes& routes) {
      if (state.exact_teacher) state.exact_teacher->run_branch(branch, layer, routes);
    });
    layer.release();
    state.save(saver, index + 1);
    return_freed_memory();
    progress.advance(work_before(index + 1) - work_before(index));
  }
}

// Tensors that share a probe divide its KL by how far each moves the hidden rows.
std::vector<TensorSensitivity> share_out(const std::vector<double>& kl, const MeasuringState& state,
                                         const ModelFiles& source) {
  const Probes& probes = state.probes;
  std::vector<double> totals(kl.size());
  for (size_t t = 0; t < probes.trials.size(); ++t) totals[probes.probe_of[t]] += probes.movements[t];
  std::vector<TensorSensitivity> tensors(probes.trials.size());
  const auto measure_ratios = [&](int64_t t) {
    tensors[t].errors =
        measure_error_ratios(source.matrices(probes.trials[t].tensor), probes.trials[t], probes.backend);
    source.release();
  };
  probes.backend.team().share(std::ssize(tensors), measure_ratios,
                              [&](int64_t t, Parcel& parcel) { parcel.list(tensors[t].errors); });
  for (size_t t = 0; t < tensors.size(); ++t) {
    const double share = probes.movements[t] > 0 ? probes.movements[t] / totals[probes.probe_of[t]] : 0;
    const size_t measured = state.gains.stand_ins[t];
    tensors[t].name = probes.trials[t].tensor.name;
    tensors[t].kl = kl[probes.probe_of[t]] * share * state.gains.gains[measured];
    for (size_t e = 0; e < state.gains.ratios[measured].size(); ++e)
      tensors[t].errors[e].ratio = state.gains.ratios[measured][e];
  }
  return tensors;
}

}  // namespace

Measurements measure_sensitivity(const ModelFiles& source, std::span<const TensorChoice> trials, const ProbeText& text,
                                 const ProbeOptions& options, Backend& backend) {
  BITSMITH_CHECK(!trials.empty() && !text.scored.empty());
  // The first tokens of a text are not scored: little can be known yet, and attention gathers on them.
  Passages passages;
  for (const Sequence& sequence : text.scored) passages.add(sequence, std::ssize(sequence) / 8);
  const std::vector<int> probe_of = assign_probes(trials, options.max_probes);
  const int probes = std::ranges::max(probe_of) + 1;
  ProbeBudget budget = budget_probes(
      source, trials,
      {probes, token_count(text.scored), token_count(text.fitted), options.max_memory, backend.pool().size()});
  budget.probe.spill_folder = budget.fitting.spill_folder = options.saved.path();

  const Weights outer(source, kOutsideLayers);
  MeasuringState state{{trials, probe_of, {backend, outer, passages.inputs(), budget.probe}, backend},
                       CalibrationGains(trials, probe_of)};
  if (trials.front().method == Method::kCalibrated)
    state.calibration.emplace(source, text.fitted, backend, budget.fitting);
  const Json saved = options.saved.load();
  const bool rounds = std::ranges::max(backend.team().gather(int{backend.has_bf16_products()})) != 0;
  // A run goes on as it began, also on ranks of other kinds.
  if (saved.is_null() ? rounds : saved["exact"].get<bool>()) {
    SweepOptions exact = budget.probe;
    exact.activations = Activations::kInt16;
    state.exact_teacher.emplace(backend, outer, passages.inputs(), exact);
  }
  outer.release();

  const int finished = state.resume(options.saved, saved);
  if (finished == 0) state.probes.start_embedding_probes(outer, passages, budget.probe);
  run_layers(state, source, finished, options.saved);
  if (state.calibration) state.gains.measure(*state.calibration, outer, trials);
  state.calibration.reset();
  state.probes.gather();

  const std::vector<double> kl = score_probes(state.probes, state.exact_teacher, outer, passages, budget.probe);
  return {trials.front().spec.value().bits, probes, std::ssize(passages.targets()), share_out(kl, state, source)};
}

}  // namespace bitsmith
