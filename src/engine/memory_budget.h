#pragma once

#include "engine/engine.h"
#include "engine/state_layout.h"

// Values for EngineOptions::memory_bytes, and how an engine divides them.
namespace bitsmith {

// What the weights and the program leave of the machine's memory, the cgroups' limit and the process's own limits. Call
// it once the model is loaded and before the server's threads start.
int64_t default_engine_memory(const Model& model, int threads);

// The same within --max-memory, which counts the whole process. Too little is an ErrorKind::kUsage.
int64_t engine_memory_within(int64_t max_memory, const Model& model, int threads);

// The rows of a prompt that go through the head together, for their log-probabilities.
inline constexpr int64_t kScoredRowsAtOnce = 8;

struct MemoryBudget {
  // With little memory, the chunks and the context come out smaller than the options ask for.
  MemoryBudget(const Model& model, Backend& backend, const EngineOptions& options);

  // The state of a sequence of this length; 0 if there is no limit to keep to.
  int64_t bytes_for(int64_t positions) const;

  std::optional<StateLayout> layout;
  const MtpHead* mtp;                   // if it runs
  int64_t state_bytes = INT64_MAX / 2;  // for the running requests and the prefix cache together
  int64_t context;
  BatchLimits batch;
};

}  // namespace bitsmith
