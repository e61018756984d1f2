#include "eval/eval_budget.h"

#include <algorithm>

#include "eval/head_scores.h"
#include "model/memory_model.h"

namespace bitsmith {

EvalLoad eval_load(const Passages& passages) {
  EvalLoad load{.scored_tokens = std::ssize(passages.targets())};
  for (const Sequence& tokens : passages.inputs()) {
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
                            model.sweep_scratch(std::min(chunk_rows, load.tokens), threads);
    // The heads leave memory a part at a time.
    const int64_t heads = (load.models + 1) * row * std::min<int64_t>(teacher.config().vocab, 16'384);
    return fixed + std::max(running, heads + head_scoring_bytes(load.models + 1, load.scored_tokens, hidden) +
                                         model.sweep_scratch(0, threads));
  };
  EvalBudget budget;
  auto& [least, memory, disk] = budget.footprint;
  least = working(kShortChunk);
  if (working(budget.sweep.chunk_rows) > max_memory) budget.sweep.chunk_rows = kShortChunk;
  memory = working(budget.sweep.chunk_rows);
  budget.sweep.max_memory = std::clamp<int64_t>(max_memory - memory, 0, budget.sweep.max_memory);

  const int64_t share = budget.sweep.max_memory / (load.models + 2);
  const int64_t running = kFloatBytes * teacher.config().row_floats() * load.tokens, scored = row * load.scored_tokens;
  (running <= share ? memory : disk) += running;
  (scored <= share ? memory : disk) += (load.models + 1) * scored;
  disk += (load.models + 1) * scored;
  return budget;
}

}  // namespace bitsmith
