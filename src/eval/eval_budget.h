#pragma once

#include "eval/eval_input.h"

namespace bitsmith {

// The size of an evaluation, known before any weights are.
struct EvalLoad {
  int64_t tokens = 0, scored_tokens = 0;  // that each model runs, and is scored on
  int64_t longest = 0;                    // passage
  int64_t models = 0;                     // beside the teacher
  int64_t largest_bytes = 0;              // of any of them
  int64_t held_bytes = 0;                 // weights that lie in memory, not in files
};

// Of `input`, or of the text that will be written if that is empty. The models are left to the caller.
EvalLoad eval_load(const EvalInput& input, const EvalSettings& settings);

// How an evaluation keeps within its memory. None of it changes the result.
struct EvalBudget {
  int64_t memory_bytes = 0, disk_bytes = 0;  // the disk is for spilled and cached rows
  SweepOptions sweep;
};

// Reads headers only. A max_memory of 0 is no limit, and one that is too little is an error.
EvalBudget budget_evaluation(const ModelFiles& teacher, const EvalLoad& load, int64_t max_memory, int threads);

}  // namespace bitsmith
