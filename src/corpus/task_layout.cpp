#include "corpus/task_layout.h"

#include <utf8proc.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "corpus/csv_rows.h"
#include "corpus/field_names.h"
#include "text/jinja/strings.h"

namespace bitsmith {

namespace {

using Strings = std::vector<std::string>;

std::string stripped(std::string_view text) { return std::string(jinja::strip(text, jinja::Ends::kBoth)); }

// A choice or a label may be stored as a number, and an empty cell of a table is null.
std::string as_text(const Json& value) {
  if (value.is_null()) return {};
  if (!value.is_number()) return value.get<std::string>();
  std::string number = dump_json(value);
  return number.ends_with(".0") ? number.substr(0, number.size() - 2) : number;
}

// A table holds a list as a JSON string.
Json as_structure(const Json& value, const std::string& where) {
  return value.is_string() ? parse_python_json(value.get_ref<const std::string&>(), where) : value;
}

Strings as_texts(const Json& list) {
  Strings texts;
  for (const Json& item : list.get_ref<const Json::array_t&>()) texts.push_back(as_text(item));
  return texts;
}

Strings counting_from(int first, size_t count) {
  Strings labels;
  while (labels.size() < count) labels.push_back(std::to_string(first++));
  return labels;
}

// The number of labels if it is none of them.
int find_answer(const Json& record, const char* key, const Strings& labels) {
  const std::string answer = record.contains(key) ? stripped(as_text(record[key])) : "";
  const auto exact = std::ranges::find(labels, answer);
  // A spreadsheet may have changed its case, or written 2 as 2.0 or 2E+00.
  const Json number = Json::parse(answer, nullptr, false);
  const std::string plain = number.is_number() ? as_text(number) : lower_case(answer);
  return static_cast<int>((exact != labels.end() ? exact : std::ranges::find(labels, plain, lower_case)) -
                          labels.begin());
}

// Python's str.capitalize.
std::string capitalized(std::string_view text) {
  std::string result;
  for (size_t at = 0; at < text.size();) {
    const auto change_case = at == 0 ? utf8proc_totitle : utf8proc_tolower;
    append_utf8(result, change_case(static_cast<utf8proc_int32_t>(next_character(text, at))));
  }
  return result;
}

// lm-eval's `preprocess`, which takes out WikiHow's [tags].
std::string without_tags(std::string_view original) {
  const std::string text = replaced(stripped(original), " [title]", ". ");
  std::string result;
  for (size_t at = 0; at < text.size();) {
    const size_t end = text[at] == '[' ? std::min(text.find_first_of("]\n", at), text.size()) : at + 1;
    const bool is_tag = text[at] == '[' && text[end] == ']';
    if (!is_tag) result.append(text, at, end - at);
    at = is_tag ? end + 1 : end;
  }
  return replaced(result, "  ", " ");
}

std::string question_prompt(const Json& question) { return "Question: " + question.get<std::string>() + "\nAnswer:"; }

// The hub has a list of texts and one of labels. AI2 has a list of pairs, inside the question.
TaskItem arc_item(const Json& record, const std::string& where) {
  const bool open_book = record.contains("question_stem");
  const Json& question = record.at(open_book ? "question_stem" : "question");
  const Json choices = as_structure((question.is_object() ? question : record).at("choices"), where);
  TaskItem item{open_book ? question.get<std::string>()
                          : question_prompt(question.is_object() ? question.at("stem") : question)};
  Strings labels;
  if (choices.is_array()) {
    for (const Json& choice : choices) {
      item.choices.push_back(as_text(choice.at("text")));
      labels.push_back(as_text(choice.at("label")));
    }
  } else {
    item.choices = as_texts(choices.at("text"));
    labels = as_texts(choices.at("label"));
  }
  labels.resize(item.choices.size(), "?");
  item.answer = find_answer(record, "answerKey", labels);
  return item;
}

TaskItem hellaswag_item(const Json& record, const std::string& where) {
  const std::string context = record.contains("ctx_a")
                                  ? as_text(record["ctx_a"]) + " " + capitalized(as_text(record.at("ctx_b")))
                                  : as_text(record.at("ctx"));
  TaskItem item{without_tags(as_text(record.at("activity_label")) + ": " + context)};
  for (const std::string& ending : as_texts(as_structure(record["endings"], where))) {
    item.choices.push_back(without_tags(ending));
  }
  item.answer = find_answer(record, "label", counting_from(0, item.choices.size()));
  return item;
}

TaskItem winogrande_item(const Json& record, const std::string& where) {
  const std::string sentence = as_text(record.at("sentence"));
  const size_t blank = sentence.find('_');
  if (blank == std::string::npos) fail(ErrorKind::kInput, "{}: the sentence has no blank; mark it with _", where);
  const std::string start = sentence.substr(0, blank);
  return {"",
          {start + as_text(record["option1"]), start + as_text(record.at("option2"))},
          find_answer(record, "answer", counting_from(1, 2)),
          stripped(sentence.substr(blank + 1))};
}

TaskItem mmlu_item(const Json& record, std::string_view file_subject, const std::string& where) {
  Strings options;
  if (record.contains("choices")) options = as_texts(as_structure(record["choices"], where));
  for (std::string letter = "A"; letter <= "Z" && record.contains(letter); ++letter[0]) {
    options.push_back(as_text(record[letter]));
  }
  if (options.size() > 26) fail(ErrorKind::kInput, "{}: the item has more choices than there are letters", where);
  const std::string subject = record.contains("subject") ? as_text(record["subject"]) : std::string(file_subject);
  TaskItem item;
  if (!subject.empty()) {
    item.context =
        "The following are multiple choice questions (with answers) about " + replaced(subject, "_", " ") + ".\n\n";
  }
  item.context += stripped(record.at(record.contains("input") ? "input" : "question").get<std::string>());
  for (const std::string& option : options) {
    item.choices.emplace_back(1, static_cast<char>('A' + item.choices.size()));
    item.context += fmt::format("\n{}. {}", item.choices.back(), option);
  }
  item.context += "\nAnswer:";
  const char* key = record.contains("target") ? "target" : "answer";
  item.answer =
      std::min(find_answer(record, key, item.choices), find_answer(record, key, counting_from(0, options.size())));
  return item;
}

TaskItem query_item(const Json& record, const std::string& where) {
  TaskItem item{record.at("query").get<std::string>(), as_texts(as_structure(record.at("choices"), where))};
  item.answer = find_answer(record, "gold", counting_from(0, item.choices.size()));
  if (item.context.starts_with("Question:") && item.context.find("\nAnswer:") == std::string::npos) {
    item.context += "\nAnswer:";
  }
  return item;
}

// Without the nulls that a table or a Parquet file has where another item has more choices, or another layout.
Json standard_fields(const Json& record) {
  Json fields = Json::object();
  for (const auto& [name, value] : record.get_ref<const Json::object_t&>()) {
    if (const auto known = task_field_named(name); known && !value.is_null()) fields.emplace(*known, Json(value));
  }
  // An empty cell before a filled one is an empty choice, and HellaSwag's ctx_b may be empty.
  const auto has_column = [&](char letter) {
    return std::ranges::any_of(record.get_ref<const Json::object_t&>(), [&](const auto& member) {
      return task_field_named(member.first) == std::string(1, letter);
    });
  };
  char end = 'A';
  while (end <= 'Z' && has_column(end)) ++end;
  while (end > 'A' && !fields.contains(std::string(1, end - 1))) --end;
  for (char letter = 'A'; letter < end; ++letter) fields.emplace(std::string(1, letter), "");
  if (fields.contains("ctx_a")) fields.emplace("ctx_b", "");
  if (fields.contains("endings")) fields.emplace("activity_label", "");
  return fields;
}

TaskItem item_by_layout(const Json& record, std::string_view subject, const std::string& where) {
  if (record.contains("answerKey")) return arc_item(record, where);
  if (record.contains("query")) return query_item(record, where);
  if (record.contains("endings")) return hellaswag_item(record, where);
  if (record.contains("option1")) return winogrande_item(record, where);
  if (record.contains("sol1")) {
    return {question_prompt(record.at("goal")),
            {as_text(record["sol1"]), as_text(record.at("sol2"))},
            find_answer(record, "label", counting_from(0, 2))};
  }
  if (record.contains("A") || record.contains("choices")) return mmlu_item(record, subject, where);
  return query_item(record, where);
}

}  // namespace

std::optional<std::string> task_field_named(std::string_view name) {
  constexpr std::string_view kFields[] = {
      "question", "question_stem", "choices", "answerKey", "activity_label", "ctx",    "ctx_a", "ctx_b",
      "endings",  "label",         "answer",  "subject",   "input",          "target", "goal",  "sol1",
      "sol2",     "sentence",      "option1", "option2",   "query",          "gold"};
  const std::string lower = lower_case(trimmed_cell(name));
  if (lower.size() == 1 && lower[0] >= 'a' && lower[0] <= 'z')
    return std::string(1, static_cast<char>(lower[0] - 'a' + 'A'));
  const auto* found = std::ranges::find(kFields, lower, lower_case);
  return found != std::end(kFields) ? std::optional(std::string(*found)) : std::nullopt;
}

TaskItem task_item(const Json& record, std::string_view subject, const std::string& where) {
  TaskItem item;
  try {
    item = item_by_layout(standard_fields(record), subject, where);
  } catch (const Json::exception&) {
    fail(ErrorKind::kInput,
         "{}: not an item of ARC, HellaSwag, MMLU, PIQA or Winogrande; write "
         R"({{"query": "...", "choices": ["...", "..."], "gold": 0}})",
         where);
  }
  if (item.choices.size() < 2 || item.choices.size() > kMaxChoices) {
    fail(ErrorKind::kInput, "{}: the item has {} choices; give 2 to {}", where, item.choices.size(), kMaxChoices);
  }
  if (item.answer >= std::ssize(item.choices)) {
    fail(ErrorKind::kInput,
         "{}: the right answer is none of the {} choices; mend it, or use the validation split if this one hides its "
         "answers",
         where, item.choices.size());
  }
  return item;
}

}  // namespace bitsmith
