#include "engine/answer.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/error.h"

namespace bitsmith {

namespace {

void rule_out_rows(std::span<const Token> rows, std::span<float> logits) {
  for (const Token row : rows) logits[row] = -std::numeric_limits<float>::infinity();
}

std::vector<TokenLogprob> likeliest_logprobs(std::span<const float> logits, float normalizer, int count,
                                             Sampler& sampler) {
  std::vector<TokenLogprob> top;
  for (const Token token : sampler.likeliest(logits, count)) top.push_back({token, logits[token] - normalizer});
  return top;
}

}  // namespace

std::vector<Token> padding_rows(const Vocabulary& vocabulary, int vocab) {
  std::vector<Token> rows;
  for (Token token = 0; vocabulary.tokenizer != nullptr && token < vocab; ++token) {
    if (!vocabulary.tokenizer->has_text(token)) rows.push_back(token);
  }
  return rows;
}

Answer::Answer(Request request, const Vocabulary& vocabulary)
    : request_(std::move(request)),
      tokens_(request_.prompt),
      random_(request_.sampling.seed ? *request_.sampling.seed : std::random_device()()),
      stop_strings_(request_.stop_strings) {
  if (vocabulary.tokenizer != nullptr) detokenizer_.emplace(*vocabulary.tokenizer);
  if (request_.thinking_limit) thinking_.emplace(*request_.thinking_limit);
  if (!request_.ignore_end) {
    request_.stop_tokens.insert(request_.stop_tokens.end(), vocabulary.stop_tokens.begin(),
                                vocabulary.stop_tokens.end());
  }
  if (request_.grammar) matcher_.emplace(request_.grammar, request_.stop_tokens);
}

Token Answer::choose(std::span<float> logits, Sampler& sampler) {
  const Token forced = thinking_ ? thinking_->forced_token().value_or(kNoToken) : kNoToken;
  const double draw = static_cast<double>(random_() >> 11) * 0x1p-53;
  if (matcher_) matcher_->mask(logits);
  // The grammar has the last word: what looked like a think block may be text inside a string.
  if (forced != kNoToken && (!matcher_ || matcher_->accept(forced))) return forced;
  const Token token = sampler.sample(logits, request_.sampling, draw);
  if (matcher_ && !matcher_->accept(token))
    fail(ErrorKind::kInput, "the grammar refused token {}, which it had allowed", token);
  return token;
}

Event Answer::advance(std::span<float> logits, std::span<const Token> padding, Sampler& sampler) {
  const int64_t prompt_length = std::ssize(request_.prompt);
  penalize(request_.sampling, tokens_, prompt_length, logits);
  if (request_.process_logits) request_.process_logits(tokens_, logits);
  rule_out_rows(padding, logits);

  Event event;
  event.token = choose(logits, sampler);
  event.prompt_logprobs = std::exchange(prompt_logprobs_, {});
  if (request_.top_logprobs || request_.all_logprobs) report_logprobs(logits, sampler, event);
  tokens_.push_back(event.token);
  if (thinking_) thinking_->add(event.token);

  event.usage.prompt_tokens = prompt_length;
  event.usage.generated_tokens = std::ssize(tokens_) - prompt_length;
  event.is_stop_token = std::ranges::find(request_.stop_tokens, event.token) != request_.stop_tokens.end();
  if (event.is_stop_token) {
    event.finish = Finish::kStop;
  } else if (event.usage.generated_tokens == request_.max_tokens) {
    event.finish = Finish::kLength;
  }
  write_text(event);
  return event;
}

void Answer::score_prompt(int64_t position, std::span<float> logits, std::span<const Token> padding, Sampler& sampler) {
  const float normalizer = sampler.log_normalizer(logits), logprob = logits[tokens_[position]] - normalizer;
  rule_out_rows(padding, logits);
  prompt_logprobs_.resize(position);  // fewer, if the prompt runs again
  prompt_logprobs_.back() = {logprob,
                             likeliest_logprobs(logits, normalizer, request_.top_logprobs.value_or(0), sampler)};
}

Event Answer::end_unanswered() { return {.finish = Finish::kLength, .prompt_logprobs = std::move(prompt_logprobs_)}; }

void Answer::report_logprobs(std::span<const float> logits, Sampler& sampler, Event& event) const {
  const float normalizer = sampler.log_normalizer(logits);
  event.logprob = logits[event.token] - normalizer;
  event.top_logprobs = likeliest_logprobs(logits, normalizer, request_.top_logprobs.value_or(0), sampler);
  if (request_.all_logprobs) {
    event.all_logprobs.assign(logits.begin(), logits.end());
    for (float& value : event.all_logprobs) value -= normalizer;
  }
}

void Answer::write_text(Event& event) {
  if (!detokenizer_) return;
  std::string text = event.is_stop_token ? "" : detokenizer_->add(event.token);
  if (event.finish) text += detokenizer_->finish();
  event.text = stop_strings_.add(text);
  event.stop_string = stop_strings_.which();
  if (stop_strings_.found()) event.finish = Finish::kStop;
  if (event.finish) event.text += stop_strings_.finish();
}

}  // namespace bitsmith
