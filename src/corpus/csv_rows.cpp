#include "corpus/csv_rows.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "base/units.h"

namespace bitsmith {

namespace {

constexpr size_t kMaxColumns = 1000;

struct ParsedRow {
  CsvRow cells{1};
  size_t length = 0;
  bool in_quotes = false, malformed = false;

  bool blank() const {
    return std::ranges::all_of(cells, [](const std::string& cell) { return trimmed_cell(cell).empty(); });
  }
};

// Without `quoting`, a quote is a character like any other.
ParsedRow parse_csv_row(std::string_view text, char delimiter, bool quoting = true) {
  ParsedRow row;
  bool closed = false;
  // Spaces belong to a cell only inside quotes.
  const auto end_cell = [&] {
    if (!std::exchange(closed, false)) row.cells.back() = std::string(trimmed_cell(row.cells.back()));
  };
  while (row.length < text.size() && !row.malformed) {
    const char c = text[row.length++];
    std::string& cell = row.cells.back();
    if (row.in_quotes) {
      closed = c == '"';
      row.in_quotes = !closed;
      if (!closed) cell += c;
    } else if (c == '\n' || c == '\r') {
      break;
    } else if (c == delimiter) {
      end_cell();
      row.cells.emplace_back();
      row.malformed = row.cells.size() > kMaxColumns;
    } else if (c == '"' && quoting && (closed || trimmed_cell(cell).empty())) {
      closed ? cell.push_back('"') : cell.clear();
      row.in_quotes = true;
    } else if (closed) {
      row.malformed = c != ' ';
    } else {
      cell += c;
    }
  }
  end_cell();
  // Most tab-separated files are written without quoting.
  return row.malformed && quoting && delimiter == '\t' ? parse_csv_row(text, delimiter, false) : row;
}

}  // namespace

std::string_view trimmed_cell(std::string_view cell) { return trimmed(cell, " \t"); }

std::vector<CsvRow> first_csv_rows(std::string_view text, char delimiter, size_t count) {
  std::vector<CsvRow> rows;
  while (!text.empty() && rows.size() < count) {
    ParsedRow row = parse_csv_row(text, delimiter);
    if (row.malformed || row.in_quotes) break;
    text.remove_prefix(row.length);
    if (!row.blank()) rows.push_back(std::move(row.cells));
  }
  return rows;
}

char find_delimiter(std::string_view text) {
  if (text.starts_with("sep=") && text.size() > 5 && text[5] == '\n' &&
      std::string_view(",\t;|").find(text[4]) != std::string_view::npos)
    return text[4];
  char best = ',';
  std::pair<int, size_t> best_fit;  // rows of one width, and that width
  for (const char delimiter : {',', '\t', ';', '|'}) {
    std::map<size_t, int> widths;
    for (const CsvRow& row : first_csv_rows(text, delimiter, 20)) {
      const std::pair fit(++widths[row.size()], row.size());
      if (row.size() > 1 && fit > best_fit) std::tie(best, best_fit) = std::pair(delimiter, fit);
    }
  }
  return best;
}

std::optional<CsvRow> read_csv_row(TextFile& file, char delimiter, std::string& where) {
  for (size_t wanted = 1;;) {
    const std::string_view text = file.peek(wanted);
    if (text.empty()) return std::nullopt;
    ParsedRow row = parse_csv_row(text, delimiter);
    if (row.length == text.size() && text.size() >= wanted && text.size() <= kMaxRecordBytes) {
      wanted = 2 * text.size();
      continue;
    }
    where = file.where();
    if (row.length > kMaxRecordBytes || row.cells.size() > kMaxColumns) {
      fail(ErrorKind::kInput, "{}: the row is over {} or {} columns; close its quote, or save the table as JSONL",
           where, format_size(kMaxRecordBytes), kMaxColumns);
    }
    if (row.malformed || row.in_quotes) {
      fail(ErrorKind::kInput, "{}: a quoted cell is not closed at its end; close it, and double the quotes inside it",
           where);
    }
    file.skip(row.length);
    wanted = 1;
    if (!row.blank()) return std::move(row.cells);
  }
}

Json csv_record(std::span<const std::string> header, CsvRow row, const std::string& where) {
  while (row.size() > header.size() && trimmed_cell(row.back()).empty()) row.pop_back();
  if (row.size() > header.size()) {
    fail(ErrorKind::kInput, "{}: the row has {} cells and the header {}; quote each cell that holds a delimiter", where,
         row.size(), header.size());
  }
  row.resize(header.size());
  Json record = Json::object();
  for (size_t column = 0; column < header.size(); ++column) {
    std::string name(trimmed_cell(header[column]));
    if (record.contains(name)) name += fmt::format(" (column {})", column + 1);
    record[name] = row[column].empty() ? Json() : Json(std::move(row[column]));
  }
  return record;
}

std::optional<CsvRow> find_csv_header(TextFile& file, char delimiter, FunctionRef<bool(const CsvRow&)> is_header,
                                      std::string& where) {
  bool dropped_rows = false;
  for (int number = 1; number <= kLatestHeaderRow; ++number) {
    std::optional<CsvRow> row = read_csv_row(file, delimiter, where);
    if (!row) break;
    if (is_header(*row)) {
      if (dropped_rows) warn("{}: this is taken for the header, and the rows above it are left out", where);
      return row;
    }
    dropped_rows = dropped_rows || !row->front().starts_with("sep=");
  }
  return {};
}

void read_csv_records(TextFile& file, char delimiter, const CsvRow& header,
                      FunctionRef<bool(const Json&, const std::string&)> record) {
  std::string where;
  while (std::optional<CsvRow> row = read_csv_row(file, delimiter, where)) {
    // Tables that were joined repeat their header, and one that was copied from Markdown ends in its fence.
    if (*row == header || *row == CsvRow{"```"}) continue;
    if (!record(csv_record(header, std::move(*row), where), where)) return;
  }
}

}  // namespace bitsmith
