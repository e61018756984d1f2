#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "engine/request.h"
#include "engine/scheduler.h"
#include "model/weights.h"

namespace bitsmith {

class Tokenizer;

struct Vocabulary {
  const Tokenizer* tokenizer = nullptr;  // without one, events have no text and any row may be sampled
  std::vector<Token> stop_tokens;
};

struct EngineOptions {
  Activations activations = Activations::kInt8;
  int64_t context = 0;      // prompt and answer together; 0 is the model's own limit
  int64_t cache_bytes = 0;  // for the prefix cache; with 0 no snapshot is taken
  int cache_entries = 256;  // a look-up compares with every entry
  BatchLimits batch;
};

struct EngineLoad {
  int64_t waiting = 0, running = 0;
  int64_t cache_bytes = 0, cache_entries = 0;
};

// Turns requests into tokens, many at a time. A request's tokens depend neither on the others nor on the cache.
// It starts no thread, and belongs to one thread at a time. The model, tokenizer and back end must outlive it.
class Engine {
 public:
  Engine(const Model& model, Vocabulary vocabulary, Backend& backend, const EngineOptions& options = {});
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  // Throws what add() would throw. Safe from any thread.
  void check(const Request& request) const;
  int64_t context() const;

  RequestId add(Request request);
  // The request makes no more events. An id that has ended is ignored.
  void cancel(RequestId id);
  bool idle() const;
  // One token for each request that is decoding, and a chunk of the prompts. The events last until the next step.
  // If it throws, every request has been dropped and the engine can be used again.
  std::span<const Event> step();

  EngineLoad load() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace bitsmith
