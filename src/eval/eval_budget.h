#pragma once
#include "eval/passages.h"
#include "model/memory_model.h"

namespace bitsmith {

// The size of an evaluation, known before any weights are.
struct EvalLoad {
  int64_t tokens = 0, scored_tokens = 0;  // that each model runs, and is scored on
  int64_t longest = 0;                    // passage
  int64_t models = 0;                     // beside the teacher
  int64_t largest_bytes = 0;              // of any of them
  int64_t held_bytes = 0;                 // weights that lie in memory, not in files
};

// The models are left to the caller.
EvalLoad eval_load(const Passages& passages);

// How an evaluation keeps within its memory. None of it changes the result.
struct EvalBudget {
  Footprint footprint;  // the disk is for spilled and cached rows
  SweepOptions sweep;
};

// Reads headers only.
EvalBudget budget_evaluation(const ModelFiles& teacher, const EvalLoad& load, int64_t max_memory, int threads);

}  // namespace bitsmith
