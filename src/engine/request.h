#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/types.h"

// What goes into the engine and what comes out.
namespace bitsmith {

class Grammar;
struct SequenceSnapshot;

using RequestId = uint64_t;
inline constexpr Token kNoToken = -1;
inline constexpr int kMaxTopLogprobs = 20;

// In mlx-lm's order: bias and penalties, then the filters on the untempered distribution, then the temperature.
struct Sampling {
  double temperature = 0;  // 0 takes the likeliest token
  double top_p = 1;        // 0 and 1 keep all
  int top_k = 0;           // 0 keeps all
  double min_p = 0;
  int min_tokens_to_keep = 1;    // that min_p cannot remove
  std::optional<uint64_t> seed;  // none: a fresh one

  std::vector<std::pair<Token, float>> logit_bias;
  double repetition_penalty = 1;  // 0 and 1 change nothing
  double presence_penalty = 0, frequency_penalty = 0;
  // A penalty looks at this many of the last tokens, the prompt's included. 0 means the whole answer and no prompt.
  int repetition_context = 20, presence_context = 0, frequency_context = 0;
};

// Once a think block has run for `max_tokens`, `closing` is written in place of sampled tokens.
struct ThinkingLimit {
  int64_t max_tokens = 0;
  Token open = kNoToken, close = kNoToken;
  bool starts_open = false;  // the prompt ends inside the block
  std::vector<Token> closing;
  std::vector<Token> before_open = {};  // `open` counts only after these
};

struct Request {
  std::vector<Token> prompt;
  std::optional<int64_t> max_tokens;  // never more than the room left in the context
  Sampling sampling;
  std::vector<std::string> stop_strings;
  std::vector<Token> stop_tokens;  // beside the model's own
  bool ignore_end = false;         // the model's own stop tokens do not stop it
  std::optional<ThinkingLimit> thinking_limit;
  std::shared_ptr<const Grammar> grammar;  // the answer keeps to it; see grammar/grammar.h

  std::optional<int> top_logprobs;  // report each token's log-probability, and this many of the likeliest
  bool all_logprobs = false;        // report the whole distribution as well
  bool prompt_logprobs = false;     // report the prompt's too. Such a request cannot start from a cached prefix
  // Runs before each sampling, with the prompt and the answer so far. It may change the logits.
  std::function<void(std::span<const Token> tokens, std::span<float> logits)> process_logits;

  // The prefix cache shares nothing between requests that differ in this.
  std::string cache_scope;
  // How much of the prompt a later one is likely to start with. The prefix cache saves the state there.
  std::optional<int64_t> reusable_tokens;
  // Where other prompts are likely to part from this one, such as the end of the system turn. In tokens.
  std::vector<int64_t> shared_prefixes;

  // For callers that keep snapshots themselves: one to start from, as far as it fits the prompt.
  std::shared_ptr<const SequenceSnapshot> start;
  bool keep_snapshot = false;  // report the state after the prompt
};

enum class Finish { kStop, kLength };

struct TokenLogprob {
  Token token = kNoToken;
  float logprob = 0;
};

// From the model's own distribution, without bias, penalties or grammar.
struct PromptLogprob {
  float logprob = 0;
  std::vector<TokenLogprob> top_logprobs;  // likeliest first
};

struct Usage {
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;     // of the prompt
  int64_t generated_tokens = 0;  // a stop token counts
  double prompt_seconds = 0;     // from the start of the work to the first token
  double decode_seconds = 0;     // from the first token on
  int64_t drafted_tokens = 0, accepted_tokens = 0;
};

// One generated token. A request's last event has `finish`.
struct Event {
  RequestId id = 0;
  Token token = kNoToken;  // kNoToken only when max_tokens is 0, or with an error
  bool is_stop_token = false;
  // Whole characters that became final with this token. It never holds a stop token or a stop string.
  std::string text;
  float logprob = 0;
  std::vector<TokenLogprob> top_logprobs;  // likeliest first
  std::vector<float> all_logprobs;         // [config.vocab]
  std::optional<Finish> finish;
  Usage usage;                                       // so far
  std::string stop_string;                           // the one that ended the answer, if any did
  std::vector<PromptLogprob> prompt_logprobs;        // in the first event: [i] is that of prompt[i + 1]
  std::shared_ptr<const SequenceSnapshot> snapshot;  // in the first event
  // Why this request, and no other, has failed. The event is its last, and says nothing else.
  std::exception_ptr error;
  bool from_draft = false;
};

}  // namespace bitsmith
