#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/function_ref.h"
#include "base/json.h"
#include "corpus/text_file.h"

namespace bitsmith {

using CsvRow = std::vector<std::string>;

inline constexpr int kLatestHeaderRow = 10;

// The delimiter among comma, tab, semicolon and bar that splits the first rows of `text` most evenly.
char find_delimiter(std::string_view text);
// Up to `count` rows that are not blank. They stop early at one that is malformed.
std::vector<CsvRow> first_csv_rows(std::string_view text, char delimiter, size_t count);

// The next row that is not blank, quoted as in RFC 4180, and its "FILE, line N". Nothing at the end of the file.
std::optional<CsvRow> read_csv_row(TextFile& file, char delimiter, std::string& where);
// An object with the header's names, trimmed, for keys. An empty cell is null.
Json csv_record(std::span<const std::string> header, CsvRow row, const std::string& where);
std::string_view trimmed_cell(std::string_view cell);

// A spreadsheet may have a title, notes or a line such as "sep=;" above its header. Gives the first of the next rows
// that `is_header` accepts, or nothing.
std::optional<CsvRow> find_csv_header(TextFile& file, char delimiter, FunctionRef<bool(const CsvRow&)> is_header,
                                      std::string& where);
// The rows after it, as records. `record` gets each with its place, and returns false to stop.
void read_csv_records(TextFile& file, char delimiter, const CsvRow& header,
                      FunctionRef<bool(const Json&, const std::string&)> record);

}  // namespace bitsmith
