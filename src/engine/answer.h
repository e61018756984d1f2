#pragma once

#include <optional>
#include <random>
#include <span>
#include <vector>

#include "engine/engine.h"
#include "engine/sampler.h"
#include "engine/stop_rules.h"
#include "grammar/grammar.h"
#include "text/detokenizer.h"

namespace bitsmith {

// The rows of the head that name no token.
std::vector<Token> padding_rows(const Vocabulary& vocabulary, int vocab);

// One request's way from rows of logits to events: penalties, grammar, sampling, text and stopping. It knows no model.
class Answer {
 public:
  // The request has been checked, and has max_tokens.
  Answer(Request request, const Vocabulary& vocabulary);

  const Request& request() const { return request_; }
  // The prompt, then the answer so far.
  std::span<const Token> tokens() const { return tokens_; }

  // False while its grammar still works on the next token's mask, after waiting up to `patience`.
  bool can_advance(std::chrono::microseconds patience) { return !matcher_ || matcher_->is_ready(patience); }
  // Chooses the next token, which is never one of `padding`. It overwrites the logits.
  Event advance(std::span<float> logits, std::span<const Token> padding, Sampler& sampler);
  // Takes the logits that predict prompt[position], for the first event. It overwrites them.
  void score_prompt(int64_t position, std::span<float> logits, std::span<const Token> padding, Sampler& sampler);
  // The only event of a request for no tokens.
  Event end_unanswered();

 private:
  Token choose(std::span<float> logits, Sampler& sampler);
  void report_logprobs(std::span<const float> logits, Sampler& sampler, Event& event) const;
  void write_text(Event& event);

  Request request_;
  std::vector<Token> tokens_;
  std::mt19937_64 random_;
  std::optional<Detokenizer> detokenizer_;
  StopStrings stop_strings_;
  std::optional<ThinkingBudget> thinking_;
  std::optional<GrammarMatcher> matcher_;
  std::vector<PromptLogprob> prompt_logprobs_;
};

}  // namespace bitsmith
