#include "eval/text_scores.h"

#include <algorithm>
#include <cmath>

namespace bitsmith {

TextScores score_text(std::span<const TokenScore> teacher, std::span<const TokenScore> model, int64_t window_rows) {
  const auto window_means = [&](FunctionRef<double(int64_t)> value_at) {
    std::vector<double> means(std::ssize(model) / window_rows);
    for (int64_t row = 0; row < std::ssize(model); ++row) means[row / window_rows] += value_at(row);
    for (double& mean : means) mean /= static_cast<double>(window_rows);
    return means;
  };
  TextScores scores;
  scores.window_kl = window_means([&](int64_t row) { return model[row].kl; });
  scores.kl = estimate_mean(scores.window_kl);
  scores.top1_agreement = estimate_mean(
      window_means([&](int64_t row) { return model[row].likeliest == teacher[row].likeliest ? 1.0 : 0.0; }));
  const Estimate loss = estimate_mean(window_means([&](int64_t row) { return -model[row].log_probability; }));
  scores.perplexity = {std::exp(loss.mean), std::exp(loss.mean) * loss.standard_error};

  std::vector<double> sorted;
  for (const TokenScore& token : model) sorted.push_back(token.kl);
  std::ranges::sort(sorted);
  scores.kl_median = quantile(sorted, 0.5);
  scores.kl_p99 = quantile(sorted, 0.99);
  scores.kl_max = sorted.back();
  return scores;
}

PairedDifference paired_difference(const TextScores& baseline, const TextScores& model) {
  std::vector<double> differences = model.window_kl;
  for (size_t w = 0; w < differences.size(); ++w) differences[w] -= baseline.window_kl[w];
  const Estimate difference = estimate_mean(differences);
  return {difference, t_test_p_value(difference, std::ssize(differences))};
}

}  // namespace bitsmith
