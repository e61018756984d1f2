#include "eval/eval_budget.h"

#include <algorithm>

#include "eval/head_scores.h"
#include "model/memory_model.h"

namespace bitsmith {

EvalLoad eval_load(const EvalInput& input, const EvalSettings& settings) {
  if (input.empty()) return {own_eval_tokens(settings), own_eval_tokens(settings) / 2, settings.context};
  EvalLoad load{.scored_tokens = std::ssize(input.passages.targets())};
  for (const Sequence& tokens : input.passages.inputs()) {
    load.tokens += std::ssize(tokens);
    load.longest = std::max<int64_t>(load.longest, std::ssize(tokens));
  }
  return load;
}

EvalBudget budget_evaluation(const ModelFiles& teacher, const EvalLoad& load, int64_t max_memory, int threads) {
  constexpr int64_t kShortChunk = 512, kBytesPerToken = 16;
  const MemoryModel model(teacher);
  const int64_t hidden = teacher.config().hidden, row = kFloatBytes * hidden;
  // Each model's headers stay, and its tokenizer is read while the teacher's is held.
  const int64_t fixed = std::max(model.program, model.opening) + load.models * (model.program / 16) + load.held_bytes +
                        kBytesPerToken * load.tokens;
  const int64_t times = std::max<int64_t>(ceil_div(load.largest_bytes, teacher.bytes()), 1);
  const auto working = [&](int64_t chunk_rows) {
    const int64_t running = times * std::max(model.layer, model.outer) + model.state(load.longest) +
                            model.scratch(std::min(chunk_rows, load.tokens), threads);
    // The heads leave memory a part at a time.
    const int64_t heads = (load.models + 1) * row * std::min<int64_t>(teacher.config().vocab, 16'384);
    return fixed + std::max(running, heads + head_scoring_bytes(load.models + 1, load.scored_tokens, hidden) +
                                         model.scratch(0, threads));
  };
  require_memory(working(kShortChunk), max_memory, "evaluating");
  EvalBudget budget;
  if (max_memory > 0 && working(budget.sweep.chunk_rows) > max_memory) budget.sweep.chunk_rows = kShortChunk;
  budget.memory_bytes = working(budget.sweep.chunk_rows);
  if (max_memory > 0) budget.sweep.max_memory = std::min(budget.sweep.max_memory, max_memory - budget.memory_bytes);

  const int64_t share = budget.sweep.max_memory / (load.models + 2);
  const int64_t running = kFloatBytes * teacher.config().row_floats() * load.tokens, scored = row * load.scored_tokens;
  (running <= share ? budget.memory_bytes : budget.disk_bytes) += running;
  (scored <= share ? budget.memory_bytes : budget.disk_bytes) += (load.models + 1) * scored;
  budget.disk_bytes += (load.models + 1) * scored;
  return budget;
}

}  // namespace bitsmith
