#include "plan/probe_scores.h"

#include <algorithm>
#include <deque>

#include "base/system.h"
#include "eval/statistics.h"
#include "plan/likely_vocabulary.h"
#include "plan/trial_quantizer.h"

namespace bitsmith {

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

std::vector<double> score_probes(Probes& probes, const std::optional<LayerSweep>& exact_teacher, const Weights& outer,
                                 const Passages& passages, const SweepOptions& options) {
  const Slot head_slot = outer.config().tied_embeddings ? kEmbeddingSlot : kHeadSlot;

  return_freed_memory();
  std::deque<RowStore> rows;
  std::vector<HeadInput> heads;
  // Returns the place in `heads`.
  const auto add = [&](LayerSweep sweep, Activations activations) {
    rows.push_back(passages.scored_rows(std::move(sweep), outer, options));
    heads.push_back({"the source", outer.matrix(kHeadSlot), &rows.back(), true, activations, outer.config().logit_cap});
    return heads.size() - 1;
  };

  if (exact_teacher) add(*exact_teacher, exact_teacher->activations());
  const size_t teacher = add(probes.teacher, options.activations);
  std::vector<size_t> place_of;
  for (std::optional<LayerSweep>& sweep : probes.sweeps) {
    place_of.push_back(add(sweep ? std::move(*sweep) : LayerSweep(probes.teacher), options.activations));
  }
  const RowBuffer likely = likely_head_rows(heads[teacher], probes.backend);
  const MatrixView likely_head = dense_view(likely);
  outer.release();
  for (HeadInput& head : heads) {
    head.head = likely_head;
    head.mapped = false;
  }
  std::vector<Quantized> quantized;
  for (const size_t t : trials_in(probes.trials, outer)) {
    if (probes.trials[t].tensor.slot != head_slot) continue;
    quantized = quantize_for_trial({&likely_head, 1}, probes.trials[t], probes.backend);
    heads[place_of[probes.probe_of[t]]].head = quantized.front().matrix.view();
  }

  const auto scores = score_heads(probes.backend, heads, passages.targets());
  const double floor = winsorized_kl(scores[teacher]);
  std::vector<double> kl;
  // A difference that is this small beside the floor is noise.
  for (const size_t place : place_of) kl.push_back(std::max(winsorized_kl(scores[place]) - floor, floor / 16));
  return kl;
}

}  // namespace bitsmith
