#pragma once

#include <string>
#include <vector>

#include "base/file.h"

namespace bitsmith {

inline constexpr int kMaxChoices = 64;

struct TaskItem {
  std::string context;
  std::vector<std::string> choices;  // each follows the context after one space
  int answer = 0;
  bool operator==(const TaskItem&) const = default;
};

// A multiple-choice file, with the prompts that lm-eval makes of the same items.
//
//   .jsonl:  query, choices and gold (from 0); or question, choices {text, label} and answerKey
//   other:   six lines an item: the context, the right ending's index (from 0), and four endings
std::vector<TaskItem> read_task_file(const fs::path& path);

// At most `count` items, spread evenly over the file, which may be sorted by topic.
std::vector<TaskItem> spread_sample(std::vector<TaskItem> items, int64_t count);

}  // namespace bitsmith
