#include "engine/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/error.h"

namespace bitsmith {

namespace {

constexpr int64_t kSumBlock = 1024;
constexpr float kLowestLogit = std::numeric_limits<float>::lowest();

void check_setting(std::string_view name, double value, double low, double high) {
  if (!(value >= low && value <= high)) {
    fail(ErrorKind::kInput, "{} is {}; give a value from {} to {}", name, value, low, high);
  }
}

// Calls visit(token, times) for each distinct token that a penalty looks at.
template <class Visit>
void visit_recent(std::span<const Token> tokens, int64_t prompt_length, int context, const Visit& visit) {
  const auto window =
      context == 0 ? tokens.subspan(prompt_length) : tokens.last(std::min<size_t>(context, tokens.size()));
  std::vector<Token> sorted(window.begin(), window.end());
  std::ranges::sort(sorted);
  for (auto run = sorted.begin(); run != sorted.end();) {
    const auto end = std::upper_bound(run, sorted.end(), *run);
    visit(*run, end - run);
    run = end;
  }
}

// Ties go to the lower id.
struct Likelier {
  const float* logits;
  bool operator()(Token a, Token b) const { return logits[a] > logits[b] || (logits[a] == logits[b] && a < b); }
};

std::span<Token> keep_likeliest(std::span<Token> tokens, int64_t count, const float* logits) {
  if (count >= std::ssize(tokens)) return tokens;
  std::nth_element(tokens.begin(), tokens.begin() + count, tokens.end(), Likelier{logits});
  return tokens.first(count);
}

double mass_of(std::span<const Token> tokens, const float* logits, float top) {
  double mass = 0;
  for (const Token token : tokens) mass += std::exp(logits[token] - top);
  return mass;
}

// The fewest likeliest tokens that together have `mass`. It halves the undecided range, and so needs no sort.
std::span<Token> keep_mass(std::span<Token> tokens, double mass, const float* logits, float top) {
  size_t kept = 0, end = tokens.size();
  while (end - kept > 1) {
    const auto half = keep_likeliest(tokens.subspan(kept, end - kept), static_cast<int64_t>(end - kept) / 2, logits);
    const double half_mass = mass_of(half, logits, top);
    if (half_mass >= mass) {
      end = kept + half.size();
    } else {
      mass -= half_mass;
      kept += half.size();
    }
  }
  return tokens.first(end);
}

bool uses_top_p(const Sampling& sampling) { return sampling.top_p > 0 && sampling.top_p < 1; }

}  // namespace

void check_sampling(const Sampling& sampling, int vocab) {
  constexpr double kMaxCount = std::numeric_limits<int>::max();
  check_setting("temperature", sampling.temperature, 0, 100);
  check_setting("top_p", sampling.top_p, 0, 1);
  check_setting("top_k", sampling.top_k, 0, kMaxCount);
  check_setting("min_p", sampling.min_p, 0, 1);
  check_setting("min_tokens_to_keep", sampling.min_tokens_to_keep, 1, kMaxCount);
  if (sampling.repetition_penalty != 0) check_setting("repetition_penalty", sampling.repetition_penalty, 0.01, 100);
  check_setting("presence_penalty", sampling.presence_penalty, -100, 100);
  check_setting("frequency_penalty", sampling.frequency_penalty, -100, 100);
  check_setting("repetition_context_size", sampling.repetition_context, 0, kMaxCount);
  check_setting("presence_context_size", sampling.presence_context, 0, kMaxCount);
  check_setting("frequency_context_size", sampling.frequency_context, 0, kMaxCount);
  for (const auto& [token, bias] : sampling.logit_bias) {
    check_setting("a token id in logit_bias", token, 0, vocab - 1);
    if (!(bias < std::numeric_limits<float>::infinity())) {
      fail(ErrorKind::kInput, "logit_bias of token {} is {}; give a finite number", token, bias);
    }
  }
}

void penalize(const Sampling& sampling, std::span<const Token> tokens, int64_t prompt_length, std::span<float> logits) {
  for (const auto& [token, bias] : sampling.logit_bias) logits[token] += bias;
  if (const auto factor = static_cast<float>(sampling.repetition_penalty); factor != 0 && factor != 1) {
    visit_recent(tokens, prompt_length, sampling.repetition_context, [&](Token token, int64_t) {
      logits[token] = logits[token] < 0 ? logits[token] * factor : logits[token] / factor;
    });
  }
  if (const auto penalty = static_cast<float>(sampling.presence_penalty); penalty != 0) {
    visit_recent(tokens, prompt_length, sampling.presence_context,
                 [&](Token token, int64_t) { logits[token] -= penalty; });
  }
  if (const auto penalty = static_cast<float>(sampling.frequency_penalty); penalty != 0) {
    visit_recent(tokens, prompt_length, sampling.frequency_context,
                 [&](Token token, int64_t times) { logits[token] -= penalty * static_cast<float>(times); });
  }
}

Token Sampler::argmax(std::span<const float> logits) const {
  const int64_t best = kernels_.argmax(logits.data(), std::ssize(logits));
  if (best < 0 || !std::isfinite(logits[best])) {
    fail(ErrorKind::kInput, "the logits are NaN or infinite; the model's weights may be damaged");
  }
  return static_cast<Token>(best);
}

double Sampler::sum_blocks(std::span<const float> logits, float top, float scale) {
  block_sums_.clear();
  double total = 0;
  for (int64_t first = 0; first < std::ssize(logits); first += kSumBlock) {
    const int64_t count = std::min(kSumBlock, std::ssize(logits) - first);
    total += block_sums_.emplace_back(kernels_.exp_sum(&logits[first], count, top, scale));
  }
  return total;
}

std::span<Token> Sampler::collect(std::span<const float> logits, float floor) {
  if (candidates_.size() < logits.size()) candidates_.resize(logits.size());
  return std::span(candidates_).first(kernels_.collect(logits.data(), std::ssize(logits), floor, candidates_.data()));
}

// Each filter keeps some number of the likeliest tokens. So the floor is lowered only until one of them is satisfied.
std::span<Token> Sampler::filter(std::span<const float> logits, float top, const Sampling& sampling) {
  const double mass = uses_top_p(sampling) ? sampling.top_p * sum_blocks(logits, top, 1) : 0;
  const float lowest = sampling.min_p > 0 ? top + static_cast<float>(std::log(sampling.min_p)) : kLowestLogit;
  std::span<Token> kept;
  for (int gap = 4;; gap += gap / 2) {
    const float floor = gap > 100 ? lowest : std::max(lowest, top - static_cast<float>(gap));
    kept = collect(logits, floor);
    if (floor == lowest || (sampling.top_k > 0 && std::ssize(kept) >= sampling.top_k)) break;
    if (mass > 0 && mass_of(kept, logits.data(), top) >= mass) break;
  }
  if (sampling.min_p > 0 && std::ssize(kept) < sampling.min_tokens_to_keep) {
    kept = keep_likeliest(collect(logits, kLowestLogit), sampling.min_tokens_to_keep, logits.data());
  }
  if (sampling.top_k > 0) kept = keep_likeliest(kept, sampling.top_k, logits.data());
  return mass > 0 ? keep_mass(kept, mass, logits.data(), top) : kept;
}

Token Sampler::sample(std::span<const float> logits, const Sampling& sampling, double draw) {
  const Token best = argmax(logits);
  if (sampling.temperature < 1e-6) return best;
  const float top = logits[best];
  const auto scale = static_cast<float>(1 / sampling.temperature);

  std::span<const Token> kept;
  if (uses_top_p(sampling) || sampling.top_k > 0 || sampling.min_p > 0) {
    kept = filter(logits, top, sampling);
    kept_logits_.clear();
    for (const Token token : kept) kept_logits_.push_back(logits[token]);
    logits = kept_logits_;
  }

  double left = draw * sum_blocks(logits, top, scale);
  size_t block = 0;
  while (block + 1 < block_sums_.size() && left >= block_sums_[block]) left -= block_sums_[block++];
  for (size_t i = block * kSumBlock; i < std::min<size_t>(logits.size(), (block + 1) * kSumBlock); ++i) {
    if (logits[i] > kLowestLogit) left -= std::exp((logits[i] - top) * scale);
    if (left < 0) return kept.empty() ? static_cast<Token>(i) : kept[i];
  }
  return best;  // rounding left a sliver of the block's sum unclaimed
}

float Sampler::log_normalizer(std::span<const float> logits) {
  const float top = logits[argmax(logits)];
  return top + static_cast<float>(std::log(sum_blocks(logits, top, 1)));
}

std::span<const Token> Sampler::likeliest(std::span<const float> logits, int count) {
  if (count == 0) return {};
  const std::span<Token> kept = filter(logits, logits[argmax(logits)], {.top_k = count});
  std::ranges::sort(kept, Likelier{logits.data()});
  return kept;
}

}  // namespace bitsmith
