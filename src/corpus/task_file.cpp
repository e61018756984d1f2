#include "corpus/task_file.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "corpus/text_reader.h"

namespace bitsmith {

namespace {

TaskItem parse_task_record(const Json& record, const std::string& where) {
  TaskItem item;
  int64_t answer = -1;
  try {
    if (record.contains("answerKey")) {
      item.context = "Question: " + record.at("question").get<std::string>();
      item.choices = record.at("choices").at("text").get<std::vector<std::string>>();
      const Json& labels = record.at("choices").at("label");
      answer = std::distance(labels.begin(), std::find(labels.begin(), labels.end(), record.at("answerKey")));
    } else {
      item.context = record.at("query").get<std::string>();
      item.choices = record.at("choices").get<std::vector<std::string>>();
      if (record.at("gold").is_number_integer()) answer = record.at("gold").get<int64_t>();
    }
  } catch (const Json::exception&) {
    fail(ErrorKind::kInput,
         R"({}: not a multiple-choice item; write {{"query": "...", "choices": ["...", "..."], "gold": 0}})", where);
  }
  if (item.choices.size() < 2 || item.choices.size() > kMaxChoices) {
    fail(ErrorKind::kInput, "{}: the item has {} choices; give 2 to {}", where, item.choices.size(), kMaxChoices);
  }
  if (answer < 0 || answer >= std::ssize(item.choices)) {
    fail(ErrorKind::kInput, "{}: the right answer is none of the {} choices; give gold as a number from 0", where,
         item.choices.size());
  }
  item.answer = static_cast<int>(answer);
  if (item.context.starts_with("Question:") && item.context.find("\nAnswer:") == std::string::npos) {
    item.context += "\nAnswer:";
  }
  return item;
}

std::vector<TaskItem> read_six_line_items(const fs::path& path) {
  constexpr int kLinesPerItem = 6;
  std::vector<TaskItem> items;
  int place = 0;
  for_each_line(read_text_file(path), path, [&](std::string_view line, const std::string& where) {
    if (place == 0) {
      items.push_back({std::string(line)});
    } else if (place == 1) {
      const size_t digit = line.find_first_not_of(" \t");
      if (digit != line.find_last_not_of(" \t") || line[digit] < '0' || line[digit] > '3') {
        fail(ErrorKind::kInput,
             "{}: expected the right ending's index, 0 to 3; an item is a context, that index and four endings, one a "
             "line",
             where);
      }
      items.back().answer = line[digit] - '0';
    } else {
      items.back().choices.emplace_back(line);
    }
    place = (place + 1) % kLinesPerItem;
    return true;
  });
  if (place != 0) {
    fail(ErrorKind::kInput, "{}: the last item has {} of its {} lines; complete or remove it", path.string(), place,
         kLinesPerItem);
  }
  return items;
}

}  // namespace

std::vector<TaskItem> read_task_file(const fs::path& path) {
  std::vector<TaskItem> items;
  if (is_json_lines(path)) {
    for_each_record(path, [&](const Json& record, const std::string& where) {
      items.push_back(parse_task_record(record, where));
      return true;
    });
  } else {
    items = read_six_line_items(path);
  }
  if (items.empty()) fail(ErrorKind::kInput, "{} holds no items; give a multiple-choice file", path.string());
  return items;
}

std::vector<TaskItem> spread_sample(std::vector<TaskItem> items, int64_t count) {
  if (count >= std::ssize(items)) return items;
  std::vector<TaskItem> sample;
  sample.reserve(count);
  for (int64_t i = 0; i < count; ++i) sample.push_back(std::move(items[i * std::ssize(items) / count]));
  return sample;
}

}  // namespace bitsmith
