#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/logit_kernels.h"
#include "engine/request.h"

namespace bitsmith {

// Throws, naming the setting that is out of range.
void check_sampling(const Sampling& sampling, int vocab);

// Applies the bias and the penalties. `tokens` is the prompt followed by the answer so far.
void penalize(const Sampling& sampling, std::span<const Token> tokens, int64_t prompt_length, std::span<float> logits);

// Chooses tokens from rows of logits, in time linear in the row. It holds scratch only, so one serves all requests.
class Sampler {
 public:
  Sampler() : kernels_(logit_kernels(active_isa())) {}

  // `draw` is uniform in [0, 1). A row with no finite largest value is an error.
  Token sample(std::span<const float> logits, const Sampling& sampling, double draw);
  // log Σ exp(logits): what to subtract to get log-probabilities.
  float log_normalizer(std::span<const float> logits);
  // The `count` likeliest tokens that are possible at all, likeliest first.
  std::span<const Token> likeliest(std::span<const float> logits, int count);

 private:
  Token argmax(std::span<const float> logits) const;
  double sum_blocks(std::span<const float> logits, float top, float scale);
  std::span<Token> collect(std::span<const float> logits, float floor);
  std::span<Token> filter(std::span<const float> logits, float top, const Sampling& sampling);

  const LogitKernels& kernels_;
  std::vector<Token> candidates_;
  std::vector<float> block_sums_, kept_logits_;
};

}  // namespace bitsmith
