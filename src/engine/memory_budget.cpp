#include "engine/memory_budget.h"

#include <algorithm>

#include "base/error.h"
#include "base/system.h"
#include "base/units.h"
#include "model/memory_model.h"
#include "model/mtp_weights.h"

namespace bitsmith {

namespace {

constexpr int64_t kShortestChunk = 32, kShortestContext = 64, kLeastEngineBytes = 16'000'000;

// The rest is for requests' bodies and grammars, and for what the allocator holds back.
int64_t engine_share(int64_t free_bytes) { return free_bytes / 4 * 3; }

int64_t bytes_beside_engine(const Model& model, int threads) {
  const MemoryModel memory(model.files);
  return model.files.resident_bytes() + memory.program + memory.scratch(0, threads);
}

}  // namespace

int64_t default_engine_memory(const Model& model, int threads) {
  const int64_t total = total_memory_bytes();
  // Weights that do not fit are read from disk as they are needed, so they can give way a little.
  int64_t bytes = std::max(engine_share(total - bytes_beside_engine(model, threads)), total / 8);
  if (const std::optional<int64_t> addresses = claim_address_space()) {
    constexpr int64_t kServerStacks = 40'000'000;
    bytes = std::min(bytes, engine_share(*addresses - kServerStacks - MemoryModel(model.files).scratch(0, threads)));
  }
  return std::max(bytes, kLeastEngineBytes);
}

int64_t engine_memory_within(int64_t max_memory, const Model& model, int threads) {
  const int64_t beside = bytes_beside_engine(model, threads);
  require_memory(beside + 2 * kLeastEngineBytes, max_memory, "serving this model");
  return std::min(engine_share(max_memory - beside), default_engine_memory(model, threads));
}

int64_t MemoryBudget::bytes_for(int64_t positions) const {
  if (!layout) return 0;
  constexpr int64_t kSlack = 2 * KvCache::kBlockPositions;
  return layout->bytes(positions) +
         (mtp != nullptr ? kFloatBytes * mtp->layer.branches.front().block->state_floats(positions + kSlack) : 0);
}

MemoryBudget::MemoryBudget(const Model& model, Backend& backend, const EngineOptions& options)
    : mtp(options.drafting.head ? &options.drafting.head->head() : nullptr),
      context(options.context > 0 ? options.context : model.config().max_positions),
      batch(options.batch) {
  if (std::min<int64_t>({batch.max_running, batch.chunk_alone, batch.chunk_shared}) < 1) {
    fail(ErrorKind::kUsage, "the batch and prefill step sizes must be 1 or more");
  }
  if (context > model.config().max_positions) {
    fail(ErrorKind::kUsage, "a context of {} tokens was asked for, but the model's limit is {}", context,
         model.config().max_positions);
  }
  if (options.memory_bytes == 0) return;

  const MemoryModel memory(model.files);
  // Each draft has logits, and recurrent layers keep its inputs.
  const int64_t drafts = options.drafting.kind == Draft::kNone ? 0 : kMaxDraftTokens;
  const int64_t drafting =
      drafts * (kFloatBytes * model.config().vocab +
                memory.scratch_per_row * (state_cuts_back(model.config()) ? 1 : model.config().layer_count())) +
      (mtp != nullptr ? options.drafting.head->bytes() : 0);
  const auto scratch = [&] {
    return drafting + memory.scratch(std::max<int64_t>({batch.chunk_alone, batch.chunk_shared, batch.max_running}), 0) +
           std::max<int64_t>(batch.max_running, kScoredRowsAtOnce) * kFloatBytes * model.config().vocab;
  };
  while (scratch() - drafting > options.memory_bytes / 4 && batch.chunk_alone > kShortestChunk) {
    batch.chunk_alone /= 2;
    batch.chunk_shared = std::min(batch.chunk_shared, batch.chunk_alone);
  }
  state_bytes = options.memory_bytes - scratch();
  layout.emplace(model, backend, options.activations, options.byte_cache);
  if (const int64_t least = bytes_for(std::min(context, kShortestContext)); least > state_bytes) {
    fail(ErrorKind::kIo, "{} of memory is left for requests, but one needs {}; allow more, or use a smaller model",
         format_size(options.memory_bytes), format_size(least + scratch()));
  }
  for (int64_t fits = 0; fits < context;) {
    const int64_t middle = context - (context - fits) / 2;
    if (bytes_for(middle) <= state_bytes) {
      fits = middle;
    } else {
      context = middle - 1;
    }
  }
}

}  // namespace bitsmith
