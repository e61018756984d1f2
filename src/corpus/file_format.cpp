#include "corpus/file_format.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/strings.h"
#include "corpus/csv_rows.h"
#include "corpus/json_records.h"

namespace bitsmith {

namespace {

constexpr size_t kFormatSampleBytes = 1 << 18;

std::string_view after_blanks(std::string_view text, std::string_view blanks = " \t\r\n") {
  return text.substr(std::min(text.find_first_not_of(blanks), text.size()));
}

// Unlike "[1] See" or "{{Infobox".
bool opens_like_json(std::string_view text) {
  return (text.starts_with('{') || text.starts_with('[')) && after_blanks(text, "{[ \t\r\n").starts_with('"');
}

bool has_text_key(std::string_view json) {
  for (size_t at = 0; (at = json.find('"', at)) != std::string_view::npos;) {
    const size_t length = json_value_length(json.substr(at));
    if (length == std::string_view::npos) break;
    const std::string_view name = json.substr(at + 1, length - 2);
    at += length;
    if (after_blanks(json.substr(at)).starts_with(':') && (names_text(name) || names_field(name, Field::kContent))) {
      return true;
    }
  }
  return false;
}

// Prose may open with an example in JSON, so what follows must be a record too.
bool holds_json_records(std::string_view text) {
  const bool lists_strings = text.starts_with('[') && after_blanks(text.substr(1)).starts_with('"');
  if (!lists_strings && !has_text_key(text)) return false;
  const size_t length = json_value_length(text);
  if (length == std::string_view::npos) return true;
  const std::string_view rest = after_blanks(text.substr(length));
  if (!rest.empty() && !opens_like_json(rest) && !rest.starts_with("null")) return false;
  try {
    parse_python_json(text.substr(0, length), "");
    return true;
  } catch (const Error&) {
    return false;
  }
}

bool is_column_name(std::string_view cell) {
  return cell.size() <= 40 && std::ranges::count(trimmed_cell(cell), ' ') <= 1 &&
         std::ranges::all_of(cell, [](unsigned char c) { return std::isalnum(c) || c == '_' || c == ' ' || c == ':'; });
}

// Short names over rows of the same width.
bool has_table_shape(std::vector<CsvRow> rows, bool cut_short) {
  if (cut_short && rows.size() > 2) rows.pop_back();
  return rows.size() > 1 && rows[0].size() > 1 && std::ranges::all_of(rows[0], is_column_name) &&
         std::ranges::all_of(rows, [&](const CsvRow& row) { return row.size() == rows[0].size(); });
}

}  // namespace

FileFormat find_format(TextFile& file) {
  using Kind = FileFormat::Kind;
  if (file.is_arrow()) return {Kind::kJson};
  fs::path name = lower_case(file.name());
  if (name.extension() == ".gz") name.replace_extension();
  const fs::path extension = name.extension();
  const std::string_view sample = file.peek(kFormatSampleBytes).substr(0, kFormatSampleBytes);
  const bool named_json = extension == ".jsonl" || extension == ".ndjson" || extension == ".json";
  const bool named_table = extension == ".csv" || extension == ".tsv";
  if (const std::string_view start = after_blanks(sample); opens_like_json(start)) {
    if (named_json || named_table || holds_json_records(start)) return {Kind::kJson};
    return {.resembles = "JSON"};
  }

  char delimiter = find_delimiter(sample);
  // One column of prose has commas too.
  const std::string_view first_line = trimmed_cell(sample.substr(0, sample.find('\n')));
  if (names_text(first_line)) delimiter = extension == ".tsv" ? '\t' : ',';
  if (named_table) return {Kind::kTable, delimiter};
  const std::vector<CsvRow> rows = first_csv_rows(sample, delimiter, 20);
  const bool is_table = has_table_shape(rows, sample.size() == kFormatSampleBytes);
  if (is_table && std::ranges::any_of(rows[0], names_text, trimmed_cell)) return {Kind::kTable, delimiter};
  if (named_json) return {Kind::kJson};
  return {Kind::kPlain, delimiter, is_table && rows.size() > 3 ? "a table" : ""};
}

}  // namespace bitsmith
