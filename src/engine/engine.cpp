#include "engine/engine.h"

#include <algorithm>
#include <new>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "base/system.h"
#include "engine/prompt.h"
#include "engine/runner.h"
#include "engine/sequence_pool.h"
#include "format/shard_set.h"
#include "model/mtp_weights.h"

namespace bitsmith {

namespace {

// How long a step waits for a grammar's mask. Most are ready by then, and the others' requests sit out until they are.
constexpr std::chrono::milliseconds kMaskPatience(2);

void check_token_ids(std::span<const Token> tokens, int vocab, std::string_view name) {
  for (const Token token : tokens) {
    if (token < 0 || token >= vocab) {
      fail(ErrorKind::kInput, "{} has the token id {}, but the model's ids are 0 to {}", name, token, vocab - 1);
    }
  }
}

std::exception_ptr out_of_memory(const Sequence& sequence) {
  return std::make_exception_ptr(
      Error(ErrorKind::kIo,
            fmt::format("memory ran out at {} tokens; shorten the request, or allow more memory", sequence.length())));
}

}  // namespace

struct Engine::State {
  State(const Model& model, Vocabulary words, Backend& backend, const EngineOptions& options)
      : files(model.files),
        head(options.drafting.head),
        vocab(model.config().vocab),
        layers(model.layers.size()),
        byte_cache(options.byte_cache),
        vocabulary(std::move(words)),
        padding(padding_rows(vocabulary, vocab)),
        budget(model, backend, options),
        runner(model, backend, options.activations, options.byte_cache),
        drafter(model, options.drafting, runner),
        pool(budget, options, state_cuts_back(model.config()) && !options.drafting.head) {}

  // A chunk in the batch. Its drafts follow its own rows.
  struct Placed {
    Chunk chunk;
    int64_t first_row = 0, first_draft = 0, drafts = 0;
  };

  void run_chunks(std::span<const Chunk> chunks, Phase phase);
  void place(const Chunk& chunk, Phase phase);
  void choose(const Placed& placed, Rows logits, Sequence& sequence);
  void resume_held();
  void follow(Sequence& sequence, int64_t position, int64_t first_row, Phase phase);
  void score_prompt(const Chunk& chunk, int64_t first_row, Sequence& sequence);
  Event next_event(Sequence& sequence, std::span<float> logits);
  void emit(RequestId id, Event event);
  void fail_request(RequestId id, std::exception_ptr error) {
    emit(id, {.finish = Finish::kStop, .error = std::move(error)});
  }

  // What `work` throws is this request's failure alone.
  template <class Work>
  void on_behalf_of(RequestId id, const Work& work) {
    Sequence* sequence = pool.find(id);
    try {
      if (sequence != nullptr) work(*sequence);
    } catch (const std::bad_alloc&) {
      if (pool.find(id) != nullptr) fail_request(id, out_of_memory(*sequence));
    } catch (...) {
      fail_request(id, std::current_exception());
    }
  }

  const ModelFiles& files;
  const std::shared_ptr<const MtpWeights> head;
  const int vocab;
  const size_t layers;
  const bool byte_cache;
  const Vocabulary vocabulary;
  const std::vector<Token> padding;
  const MemoryBudget budget;

  Runner runner;
  Drafter drafter;
  Sampler sampler;
  SequencePool pool;

  std::vector<Event> events;
  std::vector<RequestId> unanswered;  // requests that need no pass
  std::vector<Token> tokens;
  std::vector<Slice> slices;
  std::vector<Placed> batch;
  std::vector<int64_t> rows;
  int64_t drafted_tokens = 0, accepted_tokens = 0;
};

void Engine::State::place(const Chunk& chunk, Phase phase) {
  Sequence& sequence = *pool.find(chunk.id);
  const int64_t first_row = std::ssize(tokens),
                first_draft = batch.empty() ? 0 : batch.back().first_draft + batch.back().drafts;
  const auto part = sequence.answer.tokens().subspan(chunk.position, chunk.length);
  tokens.insert(tokens.end(), part.begin(), part.end());
  sequence.position = chunk.position + chunk.length;
  if (phase == Phase::kDecode && sequence.position == sequence.length()) {
    // The reservation ends no later than the answer.
    const int64_t room = sequence.reserved_positions - sequence.length() - 1;
    drafter.propose({sequence.answer.tokens(), sequence.prompt_length(), room, sequence.state, sequence.drafts},
                    tokens);
  }
  const int64_t drafts = std::ssize(tokens) - first_row - chunk.length;
  slices.push_back({&sequence.state, chunk.position, chunk.length + drafts, drafts});
  batch.push_back({chunk, first_row, first_draft, drafts});
}

void Engine::State::run_chunks(std::span<const Chunk> chunks, Phase phase) {
  if (chunks.empty()) return;
  tokens.clear();
  slices.clear();
  batch.clear();
  drafter.begin_step(std::ssize(chunks));
  for (const Chunk& chunk : chunks) place(chunk, phase);
  runner.run(tokens, slices, phase);

  // A sequence that computes its state again has no use for logits until it has caught up.
  std::vector<const Placed*> choosing;
  rows.clear();
  for (const Placed& placed : batch) {
    const Chunk& chunk = placed.chunk;
    on_behalf_of(chunk.id, [&](Sequence& sequence) { score_prompt(chunk, placed.first_row, sequence); });
    Sequence* sequence = pool.find(chunk.id);
    if (sequence == nullptr) continue;
    follow(*sequence, chunk.position, placed.first_row, phase);
    if (phase == Phase::kPrompt) pool.offer_snapshot(*sequence);
    if (sequence->position < sequence->length()) continue;
    choosing.push_back(&placed);
    for (int64_t i = 0; i <= placed.drafts; ++i) rows.push_back(placed.first_row + chunk.length - 1 + i);
  }
  const Rows logits = runner.logits(rows);
  for (int64_t row = 0; const Placed* placed : choosing) {
    on_behalf_of(placed->chunk.id,
                 [&](Sequence& sequence) { choose(*placed, logits.slice_rows(row, placed->drafts + 1), sequence); });
    row += placed->drafts + 1;
  }
}

// Each token is sampled as it would be without drafts. A draft that equals it only means that the next logits are
// ready.
void Engine::State::choose(const Placed& placed, Rows logits, Sequence& sequence) {
  const int64_t first_draft_row = placed.first_row + placed.chunk.length;
  const auto record_drafts = [&](int64_t right) {
    Drafter::record(sequence.drafts, placed.drafts, right);
    drafted_tokens += placed.drafts;
    accepted_tokens += right;
  };
  int64_t accepted = 0;
  for (;; ++accepted) {
    if (!sequence.answer.can_advance(kMaskPatience)) {
      pool.hold(placed.chunk.id, logits.row(accepted));
      record_drafts(accepted);
      break;
    }
    Event event = next_event(sequence, logits.row(accepted));
    event.from_draft = accepted < placed.drafts && event.token == tokens[first_draft_row + accepted];
    const bool goes_on = event.from_draft && !event.finish, ends = event.finish.has_value();
    if (!goes_on) record_drafts(accepted + (event.from_draft ? 1 : 0));
    emit(placed.chunk.id, std::move(event));
    if (ends) return;
    if (!goes_on) break;
  }
  if (accepted == 0) return;
  runner.accept({sequence.state, placed.first_draft, accepted});
  pool.advance(placed.chunk.id, accepted);
  follow(sequence, sequence.position - accepted, first_draft_row, Phase::kDecode);
}

void Engine::State::resume_held() {
  const std::vector<RequestId> held = pool.held();
  // With nothing else to run, the caller's loop would spin.
  const bool only_held = !held.empty() && std::ssize(held) == pool.load().running;
  for (const RequestId id : held) {
    on_behalf_of(id, [&](Sequence& sequence) {
      if (!sequence.answer.can_advance(only_held && id == held[0] ? kMaskPatience : std::chrono::milliseconds(0)))
        return;
      std::vector<float> logits = pool.release(id);
      emit(id, next_event(sequence, logits));
    });
  }
}

// The sequence's tokens from `position` on have joined its state, and are the batch's rows from `first_row`.
void Engine::State::follow(Sequence& sequence, int64_t position, int64_t first_row, Phase phase) {
  const int64_t count = sequence.position - position;
  drafter.follow(sequence.state, position, std::span(tokens).subspan(first_row, count),
                 runner.hidden().slice_rows(first_row, count), phase);
}

void Engine::State::score_prompt(const Chunk& chunk, int64_t first_row, Sequence& sequence) {
  if (!sequence.request().prompt_logprobs || sequence.has_answered()) return;
  const int64_t count = std::min(chunk.length, sequence.prompt_length() - 1 - chunk.position);
  for (int64_t done = 0; done < count; done += kScoredRowsAtOnce) {
    std::vector<int64_t> scored(std::min(kScoredRowsAtOnce, count - done));
    std::iota(scored.begin(), scored.end(), first_row + done);
    const Rows logits = runner.logits(scored);
    for (int64_t row = 0; row < logits.rows; ++row) {
      sequence.answer.score_prompt(chunk.position + done + row + 1, logits.row(row), padding, sampler);
    }
  }
}

Event Engine::State::next_event(Sequence& sequence, std::span<float> logits) {
  const Request& request = sequence.request();
  const bool snapshot = request.keep_snapshot && !sequence.has_answered();
  Event event =
      request.max_tokens == 0 ? sequence.answer.end_unanswered() : sequence.answer.advance(logits, padding, sampler);
  if (snapshot) {
    SequenceSnapshot kept{request.prompt, sequence.state, byte_cache};
    // Without an MTP head's part, which another engine would not keep up.
    kept.state.layers.resize(std::min(kept.state.layers.size(), layers));
    event.snapshot = std::make_shared<const SequenceSnapshot>(std::move(kept));
  }
  return event;
}

void Engine::State::emit(RequestId id, Event event) {
  Sequence& sequence = *pool.find(id);
  const double now = monotonic_seconds();
  if (sequence.started_at == 0) sequence.started_at = now;
  if (sequence.first_token_at == 0) sequence.first_token_at = now;
  event.id = id;
  event.usage.prompt_tokens = sequence.prompt_length();
  event.usage.generated_tokens = sequence.length() - sequence.prompt_length();
  event.usage.cached_tokens = sequence.cached_tokens;
  event.usage.drafted_tokens = sequence.drafts.drafted;
  event.usage.accepted_tokens = sequence.drafts.accepted;
  event.usage.prompt_seconds = sequence.first_token_at - sequence.started_at;
  event.usage.decode_seconds = now - sequence.first_token_at;
  if (events.emplace_back(std::move(event)).finish) pool.remove(id);
}

Engine::Engine(const Model& model, Vocabulary vocabulary, Backend& backend, const EngineOptions& options)
    : state_(std::make_unique<State>(model, std::move(vocabulary), backend, options)) {}

Engine::~Engine() = default;

int64_t Engine::context() const { return state_->budget.context; }

void Engine::check_weights() const {
  state_->files.shards().check_unchanged();
  if (state_->head) state_->head->check_unchanged();
}

void Engine::check(const Request& request) const {
  check_weights();
  if (request.prompt.empty()) fail(ErrorKind::kInput, "the prompt has no tokens; give some text");
  if (std::ssize(request.prompt) >= context()) throw PromptTooLong(std::ssize(request.prompt), context());
  check_token_ids(request.prompt, state_->vocab, "the prompt");
  if (request.thinking_limit) check_token_ids(request.thinking_limit->closing, state_->vocab, "the end of thinking");
  if (request.max_tokens.value_or(0) < 0) fail(ErrorKind::kInput, "max_tokens is negative; give 0 or more");
  if (const int count = request.top_logprobs.value_or(0); count < 0 || count > kMaxTopLogprobs) {
    fail(ErrorKind::kInput, "top_logprobs is {}; give 0 to {}", count, kMaxTopLogprobs);
  }
  if (!request.stop_strings.empty() && state_->vocabulary.tokenizer == nullptr) {
    fail(ErrorKind::kInput, "stop strings need a tokenizer");
  }
  if (request.grammar && request.stop_tokens.empty() &&
      (request.ignore_end || state_->vocabulary.stop_tokens.empty())) {
    fail(ErrorKind::kInput, "a constrained answer needs an end token, so it cannot go with ignore_eos");
  }
  check_stop_strings(request.stop_strings);
  check_sampling(request.sampling, state_->vocab);
}

RequestId Engine::add(Request request) {
  check(request);
  const int64_t room = context() - std::ssize(request.prompt);
  request.max_tokens = std::min(request.max_tokens.value_or(room), room);
  const bool needs_pass = request.max_tokens != 0 || request.prompt_logprobs || request.keep_snapshot;
  const RequestId id = state_->pool.add(Answer(std::move(request), state_->vocabulary));
  if (!needs_pass) state_->unanswered.push_back(id);
  return id;
}

void Engine::cancel(RequestId id) { state_->pool.cancel(id); }

bool Engine::idle() const { return state_->pool.empty(); }

std::span<const Event> Engine::step() {
  State& state = *state_;
  state.events.clear();
  try {
    for (const RequestId id : std::exchange(state.unanswered, {})) {
      state.on_behalf_of(id, [&](Sequence& sequence) { state.emit(id, sequence.answer.end_unanswered()); });
    }
    state.resume_held();
    const StepPlan& plan = state.pool.plan_step();
    state.run_chunks(plan.decode, Phase::kDecode);
    state.run_chunks(plan.prompt, Phase::kPrompt);
    // Last, so that no token of a step that met the change gets out.
    check_weights();
  } catch (const std::bad_alloc&) {
    // The budget is an estimate, and other programs want memory too.
    state.runner.free_scratch();
    if (const std::optional<RequestId> id = state.pool.recover())
      state.fail_request(*id, out_of_memory(*state.pool.find(*id)));
  } catch (...) {
    state.pool.clear();
    throw;
  }
  return state.events;
}

EngineLoad Engine::load() const {
  EngineLoad load = state_->pool.load();
  load.drafted_tokens = state_->drafted_tokens;
  load.accepted_tokens = state_->accepted_tokens;
  return load;
}

}  // namespace bitsmith
