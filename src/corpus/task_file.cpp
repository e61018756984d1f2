#include "corpus/task_file.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/units.h"
#include "corpus/csv_rows.h"
#include "corpus/file_format.h"
#include "corpus/json_records.h"
#include "corpus/task_layout.h"

namespace bitsmith {

namespace {

// MMLU's own files are named like college_physics_test.csv.
std::string subject_in_name(const fs::path& path) {
  const std::string name = path.filename().string();
  for (const char* split : {"_test.", "_val.", "_dev."}) {
    if (const size_t at = name.find(split); at != std::string::npos) return name.substr(0, at);
  }
  return {};
}

// They have no header either.
bool is_mmlu_row(const CsvRow& row) {
  const std::string_view answer = trimmed_cell(row.back());
  return row.size() == 6 && answer.size() == 1 && answer[0] >= 'A' && answer[0] <= 'D';
}

bool has_task_field(const Json& value) {
  return value.is_object() && std::ranges::any_of(value.get_ref<const Json::object_t&>(), [](const auto& member) {
           return task_field_named(member.first).has_value();
         });
}

bool starts_task_table(const CsvRow& row) {
  return is_mmlu_row(row) ||
         std::ranges::count_if(row, [](const std::string& cell) { return task_field_named(cell).has_value(); }) >= 2;
}

void read_task_table(TextFile& file, char delimiter, RecordVisitor record) {
  std::string where;
  if (file.peek().empty()) return;
  std::optional<CsvRow> header = find_csv_header(file, delimiter, &starts_task_table, where);
  if (!header) {
    fail(ErrorKind::kInput,
         "{}: no header names the columns of a task; name them query, choices and gold, or question, A, B, C, D and "
         "answer",
         file.name());
  }
  if (is_mmlu_row(*header) && !task_field_named(header->front())) {
    const CsvRow first = *std::exchange(header, CsvRow{"question", "A", "B", "C", "D", "answer"});
    record(csv_record(*header, first, where), where);
  }
  read_csv_records(file, delimiter, *header, record);
}

[[noreturn]] void refuse_long_item(const std::string& where) {
  fail(ErrorKind::kInput, "{}: the item is over {}; shorten or remove it", where, format_size(kMaxRecordBytes));
}

// Nothing at the end of the file. Blank lines are passed over.
std::optional<std::string> read_filled_line(TextFile& file, std::string& where) {
  while (true) {
    std::string_view text = file.peek();
    if (text.find('\n') == std::string_view::npos) text = file.peek(kMaxRecordBytes + 1);
    if (text.empty()) return std::nullopt;
    where = file.where();
    const std::string_view line = text.substr(0, text.find('\n'));
    if (line.size() > kMaxRecordBytes) refuse_long_item(where);
    file.skip(std::min(line.size() + 1, text.size()));
    if (!trimmed_cell(line).empty()) return std::string(line);
  }
}

// llama.cpp's layout of HellaSwag.
std::optional<TaskItem> read_six_line_item(TextFile& file) {
  constexpr int kLinesPerItem = 6;
  TaskItem item;
  std::string where;
  for (int place = 0; place < kLinesPerItem; ++place) {
    std::optional<std::string> line = read_filled_line(file, where);
    if (!line && place == 0) return std::nullopt;
    if (!line) {
      fail(ErrorKind::kInput, "{}: the last item has {} of its {} lines; complete or remove it", file.name(), place,
           kLinesPerItem);
    }
    if (place != 1) {
      (place == 0 ? item.context : item.choices.emplace_back()) = std::move(*line);
      continue;
    }
    const std::string_view digit = trimmed_cell(*line);
    if (digit.size() != 1 || digit[0] < '0' || digit[0] > '3') {
      fail(ErrorKind::kInput,
           "{}: expected the right ending's index, 0 to 3; give JSONL or CSV, or six lines an item: a context, that "
           "index and four endings",
           where);
    }
    item.answer = digit[0] - '0';
  }
  return item;
}

}  // namespace

std::vector<TaskItem> read_task_file(const fs::path& path) {
  TextFile file(path);
  std::vector<TaskItem> items;
  const auto add = [&](TaskItem item) {
    if (std::ssize(items) == kMaxTaskItems) {
      fail(ErrorKind::kInput, "{} has over {} items; give a part of it", file.name(), format_count(kMaxTaskItems));
    }
    items.push_back(std::move(item));
  };
  const std::string subject = subject_in_name(path);
  const auto add_record = [&](const Json& record, const std::string& where) {
    if (!record.is_null()) add(task_item(record, subject, where));
    return true;
  };
  const FileFormat format = find_format(file);
  const std::vector<CsvRow> first = first_csv_rows(file.peek(), format.delimiter, kLatestHeaderRow);
  if (format.kind == FileFormat::Kind::kJson || format.resembles == "JSON") {
    Omissions omissions;
    read_json_records(
        file, omissions, add_record, [&](std::string_view, bool) -> bool { refuse_long_item(file.where()); },
        has_task_field);
  } else if (format.kind == FileFormat::Kind::kTable || !format.resembles.empty() ||
             std::ranges::any_of(first, starts_task_table)) {
    read_task_table(file, format.delimiter, add_record);
  } else {
    while (std::optional<TaskItem> item = read_six_line_item(file)) add(std::move(*item));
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
