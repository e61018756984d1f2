#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/file.h"

namespace bitsmith {

inline constexpr int kMaxChoices = 64;
inline constexpr int64_t kMaxTaskItems = 1'000'000;

// Each choice follows the context after one space, and is scored. With an ending, as in Winogrande, each choice is a
// context instead, and the ending is scored after it.
struct TaskItem {
  std::string context;
  std::vector<std::string> choices;
  int answer = 0;
  std::optional<std::string> ending;
  bool operator==(const TaskItem&) const = default;
};

// A multiple-choice file in a layout of docs/data.md, with the prompts that lm-eval makes of the same items.
std::vector<TaskItem> read_task_file(const fs::path& path);

// At most `count` items, spread evenly over the file, which may be sorted by topic.
std::vector<TaskItem> spread_sample(std::vector<TaskItem> items, int64_t count);

}  // namespace bitsmith
