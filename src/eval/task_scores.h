#pragma once

#include <span>
#include <vector>

#include "corpus/task_file.h"
#include "eval/head_scores.h"
#include "eval/passages.h"
#include "eval/statistics.h"
#include "text/tokenizer.h"

namespace bitsmith {

// Under one rule for choosing the answer.
struct Accuracy {
  Estimate right;
  // Against the teacher's answers. A change from one wrong answer to another is neither gained nor lost.
  int64_t changed = 0, gained = 0, lost = 0;
  double p_value = 1;
};

struct TaskScores {
  Accuracy plain;       // the likeliest choice: lm-eval's acc
  Accuracy normalized;  // the likeliest for each character: acc_norm
};

// One passage for each choice, split into context and continuation as lm-eval does. `name` is for errors.
void add_task_passages(std::span<const TaskItem> items, const Tokenizer& tokenizer, std::string_view name,
                       Passages& passages);

// The log-likelihood of each of `count` passages.
std::vector<double> passage_likelihoods(const Passages& passages, int64_t first, int64_t count,
                                        std::span<const TokenScore> scores);

// From the log-likelihood of each choice of each item, in order.
TaskScores score_task(std::span<const TaskItem> items, std::span<const double> teacher, std::span<const double> model);

}  // namespace bitsmith
