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

// Weights differ so much that the light tokens cost far more than they tell. Those below a threshold are kept in
// proportion to their weight, and then count as the threshold, so that every sum is right on average.
TokenSample thinned(const TokenSample& sample, int64_t most) {
  if (sample.size() <= most) return sample;
  std::vector<float> falling = sample.weights;
  std::ranges::sort(falling, std::greater());
  double rest = std::accumulate(falling.begin(), falling.end(), 0.0), threshold = 0;
  for (int64_t heavy = 0; heavy < most; rest -= falling[heavy++]) {
    threshold = rest / static_cast<double>(most - heavy);
    if (falling[heavy] <= threshold) break;
  }
  if (!(threshold > 0)) return sample;
  TokenSample kept;
  double due = 0.5;
  for (int64_t i = 0; i < sample.size(); ++i) {
    due += std::min(sample.weights[i] / threshold, 1.0);
    if (due < 1) continue;
    due -= 1;
    kept.rows.push_back(sample.rows[i]);
    kept.weights.push_back(std::max(sample.weights[i], static_cast<float>(threshold)));
  }
  return kept;
}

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

ExpertSamples sample_experts(const LayerWork& work, const Norm& norm, const MixtureOfExperts& mixture,
                             const TokenSample& teacher_rows) {
  const int ranks = std::min(mixture.experts(), kRanksForEachChosen * mixture.top_k());
  std::vector<Candidates> candidates(mixture.experts());
  ExpertSamples samples{{}, {}, teacher_rows};
  RowBuffer gates;
  work.streams.student.try_chunks(work.streams.student.rows(), [&](int64_t first, Rows residual, Pass pass) {
    const Rows x = pass.scratch.normed.resize(residual.rows, residual.cols);
    norm.forward(work.student, residual, x, work.backend);
    pass.residual = residual;
    const Routing& routing = mixture.rank(work.student, x, ranks, pass);
    for (int64_t pick = 0; pick < x.rows * ranks; ++pick) {
      Candidates& expert = candidates[routing.experts[pick]];
      (pick % ranks < mixture.top_k() ? expert.chosen : expert.passed_over)
          .push_back({static_cast<int32_t>(first + pick / ranks), routing.weights[pick]});
    }
    if (!mixture.shared()) return;
    work.backend.fill(gates.resize(x.rows, 1), 1);
    mixture.apply_shared_gate(work.student, x, gates, pass);
    for (int64_t row = 0; row < std::min(x.rows, teacher_rows.size() - first); ++row) {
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
