#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "engine/request.h"
#include "engine/scheduler.h"
#include "model/weights.h"

namespace bitsmith {

class MtpWeights;
class Tokenizer;

struct Vocabulary {
  const Tokenizer* tokenizer = nullptr;  // without one, events have no text and any row may be sampled
  std::vector<Token> stop_tokens;
};

enum class Draft { kNone, kLookup, kMtp };
inline constexpr int kMaxDraftTokens = 32;  // in one step, over all requests

// Speculation: guessed tokens pass the model beside the real one, and those that it would have chosen are kept.
struct Drafting {
  Draft kind = Draft::kNone;
  std::optional<int> most_tokens = {};          // for one request in one step; by default, what suits the kind
  std::shared_ptr<const MtpWeights> head = {};  // for kMtp
};

struct EngineOptions {
  Activations activations = Activations::kInt8;
  int64_t context = 0;      // prompt and answer together; 0 is the model's own limit
  int64_t cache_bytes = 0;  // for the prefix cache; with 0 no snapshot is taken
  int cache_entries = 256;  // a look-up compares with every entry
  int64_t cache_block = 1;  // a prompt that shares only a part of another reuses whole blocks of this many tokens
  BatchLimits batch;
  // For the requests' state, scratch and the prefix cache together; 0 is no limit. See engine/memory_budget.h.
  int64_t memory_bytes = 0;
  // Memory is reserved for this much of an answer at a time. Most requests name no limit and end soon, and to reserve
  // the whole context for each would run them one by one.
  int64_t reserved_answer_tokens = 1024;
  bool byte_cache = false;  // keys and values take 8 bits
  Drafting drafting = {};
};

struct EngineLoad {
  int64_t waiting = 0, running = 0;
  int64_t cache_bytes = 0, cache_entries = 0;
  int64_t reserved_bytes = 0;  // for the state of the running requests
  int64_t restarts = 0;        // how often a request has given up its state for lack of memory, to compute it again
  int64_t drafted_tokens = 0, accepted_tokens = 0;  // so far
};

// Turns requests into tokens, many at a time. A request's tokens depend neither on the others, nor on the cache, nor on
// drafts. It belongs to one thread at a time, and starts others only for grammars' masks. The model, tokenizer and back
// end must outlive it.
class Engine {
 public:
  Engine(const Model& model, Vocabulary vocabulary, Backend& backend, const EngineOptions& options = {});
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  // Throws what add() would throw. Safe from any thread.
  void check(const Request& request) const;
  // It is an error if the weights' files were written to since they were opened. Safe from any thread.
  void check_weights() const;
  // The longest sequence that the options, the model and the memory allow.
  int64_t context() const;

  RequestId add(Request request);
  // The request makes no more events. An id that has ended is ignored.
  void cancel(RequestId id);
  bool idle() const;
  // One token for each request that is decoding, and with drafts maybe more; then a chunk of the prompts.
  // A request whose grammar is slow gets its token in a later step. The events last until the next step.
  // A request's own failure is an Event::error. If it throws, every request has been dropped and the engine can be used
  // again.
  std::span<const Event> step();

  EngineLoad load() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace bitsmith
