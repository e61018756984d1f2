#include "engine/engine.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/system.h"
#include "engine/answer.h"
#include "engine/prefix_cache.h"
#include "engine/runner.h"

namespace bitsmith {

namespace {

// A start that two prompts share is worth a snapshot, and a split pass, only if it saves this many tokens.
constexpr int64_t kMinSharedTokens = 32;

struct Sequence {
  Answer answer;
  SequenceState state;
  int64_t position = 0, cached_tokens = 0;
  std::vector<int64_t> snapshot_points;
  double started_at = 0, first_token_at = 0;

  int64_t prompt_length() const { return std::ssize(answer.request().prompt); }
};

void check_token_ids(std::span<const Token> tokens, int vocab, std::string_view name) {
  for (const Token token : tokens) {
    if (token < 0 || token >= vocab) {
      fail(ErrorKind::kInput, "{} has the token id {}, but the model's ids are 0 to {}", name, token, vocab - 1);
    }
  }
}

}  // namespace

struct Engine::State {
  State(const Model& model, Vocabulary words, Backend& backend, const EngineOptions& options)
      : vocab(model.config().vocab),
        context(options.context > 0 ? options.context : model.config().max_positions),
        caching(options.cache_bytes > 0 && options.cache_entries > 0),
        vocabulary(std::move(words)),
        padding(padding_rows(vocabulary, vocab)),
        runner(model, backend, options.activations),
        scheduler(options.batch),
        cache(options.cache_bytes, options.cache_entries) {}

  void start_waiting();
  void run_chunks(std::span<const Chunk> chunks, Phase phase);
  void emit(RequestId id, Sequence& sequence, Event event);
  void snapshot(const Sequence& sequence);
  void remove(RequestId id);

  const int vocab;
  const int64_t context;
  const bool caching;
  const Vocabulary vocabulary;
  const std::vector<Token> padding;

  Runner runner;
  Sampler sampler;
  Scheduler scheduler;
  PrefixCache cache;
  std::map<RequestId, Sequence> sequences;
  RequestId next_id = 1;

  std::vector<Event> events;
  std::vector<Token> tokens;
  std::vector<Slice> slices;
  std::vector<int64_t> last_rows;
};

void Engine::State::start_waiting() {
  while (const std::optional<RequestId> id = scheduler.next_to_start()) {
    Sequence& sequence = sequences.at(*id);
    const Request& request = sequence.answer.request();
    sequence.started_at = monotonic_seconds();
    if (request.max_tokens == 0) {
      emit(*id, sequence, {.finish = Finish::kLength, .usage = {.prompt_tokens = sequence.prompt_length()}});
      continue;
    }
    if (caching) {
      // The last token always runs, because its logits are needed.
      const int64_t most = sequence.prompt_length() - 1;
      const PrefixCache::Match match = cache.find(std::span(request.prompt).first(most));
      if (match.state != nullptr) sequence.state = *match.state;
      sequence.position = sequence.cached_tokens = match.length;
      sequence.snapshot_points = {std::min(request.reusable_tokens.value_or(most), most)};
      if (match.shared >= match.length + kMinSharedTokens) sequence.snapshot_points.push_back(match.shared);
    }
    scheduler.start_next(sequence.prompt_length(), sequence.position, sequence.snapshot_points);
  }
}

void Engine::State::run_chunks(std::span<const Chunk> chunks, Phase phase) {
  if (chunks.empty()) return;
  tokens.clear();
  slices.clear();
  last_rows.clear();
  for (const Chunk& chunk : chunks) {
    Sequence& sequence = sequences.at(chunk.id);
    const auto rows = sequence.answer.tokens().subspan(chunk.position, chunk.length);
    tokens.insert(tokens.end(), rows.begin(), rows.end());
    slices.push_back({&sequence.state, chunk.position, chunk.length});
    sequence.position = chunk.position + chunk.length;
    if (sequence.position >= sequence.prompt_length()) last_rows.push_back(std::ssize(tokens) - 1);
  }
  runner.run(tokens, slices, phase);
  const Rows logits = runner.logits(last_rows);

  int64_t row = 0;
  for (const Chunk& chunk : chunks) {
    Sequence& sequence = sequences.at(chunk.id);
    if (sequence.position >= sequence.prompt_length()) {
      emit(chunk.id, sequence, sequence.answer.advance(logits.row(row++), padding, sampler));
    } else if (std::ranges::count(sequence.snapshot_points, sequence.position) > 0) {
      snapshot(sequence);
    }
  }
}

void Engine::State::emit(RequestId id, Sequence& sequence, Event event) {
  const double now = monotonic_seconds();
  if (event.usage.generated_tokens <= 1) sequence.first_token_at = now;
  event.id = id;
  event.usage.cached_tokens = sequence.cached_tokens;
  event.usage.prompt_seconds = sequence.first_token_at - sequence.started_at;
  event.usage.decode_seconds = now - sequence.first_token_at;
  if (event.finish) remove(id);
  events.push_back(std::move(event));
}

// Only for state made by prompt rows. Decode rows sum in another order, so a fresh run would not repeat them.
void Engine::State::snapshot(const Sequence& sequence) {
  cache.insert(sequence.answer.tokens().first(sequence.position), sequence.state);
}

void Engine::State::remove(RequestId id) {
  scheduler.remove(id);
  sequences.erase(id);
}

Engine::Engine(const Model& model, Vocabulary vocabulary, Backend& backend, const EngineOptions& options)
    : state_(std::make_unique<State>(model, std::move(vocabulary), backend, options)) {
  if (std::min<int64_t>({options.batch.max_running, options.batch.chunk_alone, options.batch.chunk_shared}) < 1) {
    fail(ErrorKind::kUsage, "the batch and prefill step sizes must be 1 or more");
  }
  if (context() > model.config().max_positions) {
    fail(ErrorKind::kUsage, "a context of {} tokens was asked for, but the model's limit is {}", context(),
         model.config().max_positions);
  }
}

Engine::~Engine() = default;

int64_t Engine::context() const { return state_->context; }

void Engine::check(const Request& request) const {
  if (request.prompt.empty()) fail(ErrorKind::kInput, "the prompt has no tokens; give some text");
  if (std::ssize(request.prompt) >= context()) {
    fail(ErrorKind::kInput, "the prompt has {} tokens, but the context holds {} with the answer; shorten the prompt",
         request.prompt.size(), context());
  }
  check_token_ids(request.prompt, state_->vocab, "the prompt");
  if (request.thinking_limit) check_token_ids(request.thinking_limit->closing, state_->vocab, "the end of thinking");
  if (request.max_tokens.value_or(0) < 0) fail(ErrorKind::kInput, "max_tokens is negative; give 0 or more");
  if (const int count = request.top_logprobs.value_or(0); count < 0 || count > kMaxTopLogprobs) {
    fail(ErrorKind::kInput, "top_logprobs is {}; give 0 to {}", count, kMaxTopLogprobs);
  }
  if (!request.stop_strings.empty() && state_->vocabulary.tokenizer == nullptr) {
    fail(ErrorKind::kInput, "stop strings need a tokenizer");
  }
  check_stop_strings(request.stop_strings);
  check_sampling(request.sampling, state_->vocab);
}

RequestId Engine::add(Request request) {
  check(request);
  const int64_t room = context() - std::ssize(request.prompt);
  request.max_tokens = std::min(request.max_tokens.value_or(room), room);
  const RequestId id = state_->next_id++;
  state_->sequences.emplace(id, Sequence{Answer(std::move(request), state_->vocabulary)});
  state_->scheduler.add(id);
  return id;
}

void Engine::cancel(RequestId id) {
  const auto found = state_->sequences.find(id);
  if (found == state_->sequences.end()) return;
  const Sequence sequence = std::move(found->second);
  state_->remove(id);
  // A client that gave up on a long prompt tends to send it again.
  if (state_->caching && sequence.position > sequence.cached_tokens && sequence.position < sequence.prompt_length()) {
    state_->snapshot(sequence);
  }
}

bool Engine::idle() const { return state_->sequences.empty(); }

std::span<const Event> Engine::step() {
  State& state = *state_;
  state.events.clear();
  try {
    state.start_waiting();
    const StepPlan& plan = state.scheduler.plan_step();
    state.run_chunks(plan.decode, Phase::kDecode);
    state.run_chunks(plan.prompt, Phase::kPrompt);
  } catch (...) {
    while (!idle()) state.remove(state.sequences.begin()->first);
    throw;
  }
  return state.events;
}

EngineLoad Engine::load() const {
  return {state_->scheduler.waiting(), state_->scheduler.running(), state_->cache.bytes(), state_->cache.entries()};
}

}  // namespace bitsmith
