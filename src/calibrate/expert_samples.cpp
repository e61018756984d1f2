#include "calibrate/expert_samples.h"

#include <algorithm>
#include <numeric>

namespace bitsmith {

namespace {

constexpr int kRanksForEachChosen = 4;
constexpr int64_t kEnoughTokensPerInput = 4;

struct Candidate {
  int32_t row;
  float gate;
};

struct Candidates {
  std::vector<Candidate> chosen, passed_over;
};

TokenSample sample_of(Candidates candidates, int64_t enough, std::span<const float> token_weights) {
  std::vector<Candidate>& kept = candidates.chosen;
  if (kept.empty()) return {};
  const int64_t borrowed = std::clamp<int64_t>(enough - std::ssize(kept), 0, std::ssize(candidates.passed_over));
  if (borrowed > 0) std::ranges::stable_sort(candidates.passed_over, std::greater(), &Candidate::gate);
  kept.insert(kept.end(), candidates.passed_over.begin(), candidates.passed_over.begin() + borrowed);
  std::ranges::sort(kept, {}, &Candidate::row);
  TokenSample sample;
  for (const Candidate& candidate : kept) {
    sample.rows.push_back(candidate.row);
    sample.weights.push_back(token_weights[candidate.row] * candidate.gate * candidate.gate);
  }
  return sample;
}

}  // namespace

int64_t stored_expert_inputs(const Layer& layer, const Branch& branch) {
  const MixtureOfExperts* mixture = branch.block->as_mixture();
  if (mixture == nullptr || (!mixture->has_latent() && branch.inlet.streams() == 1)) return 0;
  return layer.tensors[mixture->routed()->input_projections().front()].cols;
}

ExpertSamples sample_experts(const LayerWork& work, const Branch& branch, const TokenSample& teacher_rows) {
  const MixtureOfExperts& mixture = *branch.block->as_mixture();
  const int ranks = std::min(mixture.experts(), kRanksForEachChosen * mixture.top_k());
  std::vector<Candidates> candidates(mixture.experts());
  ExpertSamples samples{{}, {}, teacher_rows, {branch.inlet, mixture.routed()}};
  if (const int64_t width = stored_expert_inputs(work.source.layer(), branch)) {
    const SweepOptions& room = work.settings.kept_inputs;
    samples.inputs.emplace(work.streams.student.rows(), width, room.max_memory, room.spill_folder);
    samples.branch.inlet = {};
  }
  const auto held = work.student.hold(work.backend);
  // Of one chunk.
  Routing routing;
  RowBuffer gates, inputs;
  const auto route = [&](int64_t, Rows residual, Pass pass) {
    const Rows x = branch.inlet.read(work.student, residual, pass);
    if (samples.inputs) inputs = RowBuffer(mixture.expert_input(work.student, x, pass));
    pass.residual = residual;
    routing = mixture.rank(work.student, x, ranks, pass);
    work.backend.fill(gates.resize(x.rows, 1), 1);
    if (mixture.shared()) mixture.apply_shared_gate(work.student, x, gates, pass);
  };
  const auto carry = [&](Parcel& parcel) {
    parcel.list(routing.experts);
    parcel.list(routing.weights);
    parcel.buffer(gates);
    parcel.buffer(inputs);
  };
  work.streams.student.relay_chunks(work.streams.student.rows(), route, carry, [&](int64_t first) {
    if (samples.inputs) samples.inputs->write(first, inputs);
    for (int64_t pick = 0; pick < gates.rows() * ranks; ++pick) {
      Candidates& expert = candidates[routing.experts[pick]];
      (pick % ranks < mixture.top_k() ? expert.chosen : expert.passed_over)
          .push_back({static_cast<int32_t>(first + pick / ranks), routing.weights[pick]});
    }
    for (int64_t row = 0; row < std::min(gates.rows(), teacher_rows.size() - first); ++row) {
      samples.shared.weights[first + row] *= gates[row][0] * gates[row][0];
    }
  });
  // The teacher's rows have passed the experts, so they tell better how much an error there matters.
  std::vector<float> weights = inverse_row_energies(work.streams.student, work.backend.pool());
  std::ranges::copy(teacher_rows.weights, weights.begin());
  for (const Candidates& expert : candidates) samples.chosen.push_back(std::ssize(expert.chosen));
  samples.routed.resize(candidates.size());
  const int64_t enough = kEnoughTokensPerInput * work.source.config().hidden;
  // An expert that is chosen more often than the average gains next to nothing by it.
  const int64_t most = std::max(enough, work.streams.student.rows() * mixture.top_k() / mixture.experts());
  work.backend.pool().parallel_for(std::ssize(candidates), [&](int64_t expert, int) {
    samples.routed[expert] = thinned(sample_of(std::move(candidates[expert]), enough, weights), most);
  });
  return samples;
}

std::vector<int64_t> pilot_experts(const ExpertSamples& samples) {
  std::vector<int64_t> reached(samples.chosen.size());
  std::iota(reached.begin(), reached.end(), 0);
  std::erase_if(reached, [&](int64_t expert) { return samples.chosen[expert] == 0; });
  std::ranges::stable_sort(reached, {}, [&](int64_t expert) { return samples.chosen[expert]; });
  const size_t count = std::min(reached.size(), std::max<size_t>(4, reached.size() / 16));
  std::vector<int64_t> pilots;
  for (size_t i = 0; i < count; ++i) pilots.push_back(reached[(2 * i + 1) * reached.size() / (2 * count)]);
  return pilots;
}

}  // namespace bitsmith
