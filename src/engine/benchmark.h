#pragma once

#include "backend/backend.h"
#include "blocks/profile.h"
#include "model/weights.h"

namespace bitsmith {

struct BenchmarkOptions {
  int64_t prompt_tokens = 2048, decode_tokens = 128;  // for each sequence
  int batch = 1;
  int64_t context = 0;  // tokens in each sequence when decoding starts, if more than the prompt
  Activations activations = Activations::kInt8;
  uint64_t seed = 0;
  bool byte_cache = false;
  int drafts = 0;  // verified and accepted in each step of decoding, which still counts as one token
};

struct BenchmarkPhase {
  int64_t tokens = 0;  // summed over the batch
  double seconds = 0;
  Profile profile;

  double tokens_per_second() const { return tokens > 0 ? static_cast<double>(tokens) / seconds : 0; }
};

struct BenchmarkResult {
  BenchmarkPhase prefill, decode;
};

// Times the passes that the engine runs, with the head and a greedy choice, after a warm-up. Each sequence is fed
// seeded random tokens of its own: a model's own choices can fall into a loop that keeps a few experts in cache.
BenchmarkResult run_benchmark(const Model& model, Backend& backend, const BenchmarkOptions& options);

}  // namespace bitsmith
