#pragma once

#include <map>
#include <vector>

#include "engine/answer.h"
#include "engine/drafter.h"
#include "engine/memory_budget.h"
#include "engine/prefix_cache.h"
#include "engine/scheduler.h"

namespace bitsmith {

struct Sequence {
  Answer answer;
  SequenceState state;
  int64_t position = 0;  // the tokens in `state`
  int64_t cached_tokens = 0;
  double started_at = 0, first_token_at = 0;

  int64_t reserved_positions = 0;  // 0 while it waits
  bool runs_alone = false;         // memory ran out while it had company
  std::vector<int64_t> snapshot_points;
  DraftHistory drafts;
  std::vector<float> held_logits;  // of its next token, while it waits for its grammar

  const Request& request() const { return answer.request(); }
  int64_t prompt_length() const { return std::ssize(request().prompt); }
  int64_t length() const { return std::ssize(answer.tokens()); }
  bool is_running() const { return reserved_positions > 0; }
  bool has_answered() const { return length() > prompt_length(); }
};

// The requests of an engine, and the memory of their state. It decides which may run and where each starts.
//
// A request starts when its prompt and the next stretch of its answer fit, and the prefix cache gets what is left. If
// answers outgrow the memory, the youngest request gives up its state and later computes it again, to the same bits.
class SequencePool {
 public:
  SequencePool(const MemoryBudget& budget, const EngineOptions& options, bool state_cuts_back);

  RequestId add(Answer answer);
  Sequence* find(RequestId id);
  void remove(RequestId id);
  // Keeps the work on a prompt: a client that gave up on a long one tends to send it again.
  void cancel(RequestId id);
  void clear();
  bool empty() const { return sequences_.empty(); }

  // Makes room for the next step, and gives its rows.
  const StepPlan& plan_step();
  // Moves a sequence past drafts that it has accepted.
  void advance(RequestId id, int64_t rows);
  // A sequence that is held sits out the steps. release() gives its logits back.
  void hold(RequestId id, std::span<const float> logits);
  std::vector<float> release(RequestId id);
  std::vector<RequestId> held() const;
  // After a chunk of its prompt has run.
  void offer_snapshot(const Sequence& sequence);
  // After a step has run out of memory: drops the cache and all state, and has the requests that ran try one at a time.
  // If there was nothing to free, it returns the request that cannot run.
  std::optional<RequestId> recover();

  EngineLoad load() const;

 private:
  int64_t next_reservation(const Sequence& sequence) const;
  int64_t reserved_bytes() const;
  void extend_reservations();
  void start_waiting();
  bool waits_for_shared_prefix(const Sequence& sequence);
  void start(RequestId id, Sequence& sequence);
  void restart(RequestId id, Sequence& sequence);
  void fit_cache();
  bool is_cached(const Sequence& sequence) const { return caching_ && !sequence.runs_alone; }

  const MemoryBudget& budget_;
  const bool caching_, state_cuts_back_, byte_cache_;
  const int64_t reserved_answer_tokens_;
  Scheduler scheduler_;
  PrefixCache cache_;
  std::map<RequestId, Sequence> sequences_;  // oldest first
  RequestId next_id_ = 1;
  int64_t restarts_ = 0;
};

}  // namespace bitsmith
