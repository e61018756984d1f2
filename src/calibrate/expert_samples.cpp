#include "calibrate/expert_samples.h"

#include <algorithm>
#include <cmath>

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

ExpertSamples sample_experts(const LayerWork& work, const TokenSample& followed) {
  const ModelConfig& config = work.source.config();
  const int ranks = std::min(config.experts, kRanksForEachChosen * config.top_k);
  std::vector<Candidates> candidates(config.experts);
  ExpertSamples samples{{}, {}, followed};
  RowBuffer x, logits;
  Routing routing;
  work.streams.student.for_each_chunk([&](int64_t first, ConstRows hidden) {
    work.backend.rms_norm(hidden, work.student.values(Role::kFeedForwardNorm), config.norm_epsilon,
                          x.resize(hidden.rows, hidden.cols));
    work.backend.matmul(work.student.matrix(Role::kRouter), x, logits.resize(hidden.rows, config.experts));
    work.backend.route(logits, ranks, false, routing);
    for (int64_t row = 0; row < hidden.rows; ++row) {
      const float* gates = &routing.weights[row * ranks];
      float total = config.renormalize_routes ? 0 : 1;
      for (int rank = 0; config.renormalize_routes && rank < config.top_k; ++rank) total += gates[rank];
      for (int rank = 0; rank < ranks; ++rank) {
        Candidates& expert = candidates[routing.experts[row * ranks + rank]];
        (rank < config.top_k ? expert.chosen : expert.passed_over)
            .push_back({static_cast<int32_t>(first + row), gates[rank] / total});
      }
    }
    if (!work.source.has(Role::kSharedSwitch)) return;
    work.backend.matmul(work.student.matrix(Role::kSharedSwitch), x, logits.resize(hidden.rows, 1));
    for (int64_t row = 0; row < std::min(hidden.rows, followed.size() - first); ++row) {
      const float gate = 1 / (1 + std::exp(-logits[row][0]));
      samples.shared.weights[first + row] *= gate * gate;
    }
  });
  // The teacher's rows have passed the experts, so they tell better how much an error there matters.
  std::vector<float> weights = inverse_row_energies(work.streams.student);
  std::ranges::copy(followed.weights, weights.begin());
  for (Candidates& expert : candidates) {
    samples.chosen.push_back(std::ssize(expert.chosen));
    samples.routed.push_back(sample_of(std::move(expert), kEnoughTokensPerInput * config.hidden, weights));
  }
  return samples;
}

}  // namespace bitsmith
