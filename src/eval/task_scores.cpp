#include "eval/task_scores.h"

#include <algorithm>
#include <string>

#include "base/error.h"
#include "base/utf8.h"

namespace bitsmith {

namespace {

int chosen_answer(const TaskItem& item, std::span<const double> likelihoods, bool per_character) {
  std::vector<double> merits(likelihoods.begin(), likelihoods.begin() + std::ssize(item.choices));
  for (size_t c = 0; per_character && c < merits.size(); ++c) {
    merits[c] /= static_cast<double>(count_characters(item.choices[c]));
  }
  return static_cast<int>(std::ranges::max_element(merits) - merits.begin());
}

Accuracy measure_accuracy(std::span<const TaskItem> items, std::span<const double> teacher,
                          std::span<const double> model, bool per_character) {
  Accuracy accuracy;
  std::vector<double> right;
  for (const TaskItem& item : items) {
    const int before = chosen_answer(item, teacher, per_character);
    const int after = chosen_answer(item, model, per_character);
    right.push_back(after == item.answer ? 1 : 0);
    if (after != before) {
      ++accuracy.changed;
      if (after == item.answer) ++accuracy.gained;
      if (before == item.answer) ++accuracy.lost;
    }
    teacher = teacher.subspan(item.choices.size());
    model = model.subspan(item.choices.size());
  }
  accuracy.right = estimate_mean(right);
  accuracy.p_value = mcnemar_p_value(accuracy.gained, accuracy.lost);
  return accuracy;
}

}  // namespace

void add_task_passages(std::span<const TaskItem> items, const Tokenizer& tokenizer, std::string_view name,
                       Passages& passages) {
  for (const TaskItem& item : items) {
    for (const std::string& choice : item.choices) {
      const std::string& prompt = item.ending ? choice : item.context;
      // White space at the end of the context belongs to the continuation's first token.
      const Sequence context =
          tokenizer.encode(prompt.substr(0, prompt.find_last_not_of(" \t\r\n") + 1), AddSpecial::kYes);
      Sequence tokens = tokenizer.encode(prompt + " " + item.ending.value_or(choice), AddSpecial::kYes);
      if (context.empty() || tokens.size() <= context.size()) {
        fail(ErrorKind::kInput, "{}: the item \"{}\" has an empty context or choice; fill it in or remove it", name,
             repair_utf8(prompt.substr(0, 60)));
      }
      std::ranges::copy(context, tokens.begin());
      passages.add(tokens, std::ssize(context) - 1);
    }
  }
}

std::vector<double> passage_likelihoods(const Passages& passages, int64_t first, int64_t count,
                                        std::span<const TokenScore> scores) {
  std::vector<double> sums(count);
  for (int64_t p = 0; p < count; ++p) {
    for (int64_t row = passages.first_target(first + p); row < passages.first_target(first + p + 1); ++row) {
      sums[p] += scores[row].log_probability;
    }
  }
  return sums;
}

TaskScores score_task(std::span<const TaskItem> items, std::span<const double> teacher, std::span<const double> model) {
  return {measure_accuracy(items, teacher, model, false), measure_accuracy(items, teacher, model, true)};
}

}  // namespace bitsmith
