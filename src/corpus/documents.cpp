#include "corpus/documents.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "corpus/csv_rows.h"
#include "corpus/file_format.h"
#include "corpus/json_records.h"
#include "corpus/record_layout.h"

namespace bitsmith {

namespace {

void read_plain_text(TextFile& file, DocumentSink& sink) {
  for (std::string_view text; !(text = file.peek()).empty(); file.skip(text.size())) {
    if (!sink.add_text(text, DocumentSink::End::kNotYet)) return;
  }
  sink.add_text("", DocumentSink::End::kOfFile);
}

void read_table(TextFile& file, char delimiter, RecordVisitor record) {
  std::string where;
  const auto names_a_text = [](const CsvRow& row) { return std::ranges::any_of(row, names_text, trimmed_cell); };
  if (const auto header = find_csv_header(file, delimiter, names_a_text, where))
    return read_csv_records(file, delimiter, *header, record);
  fail(ErrorKind::kInput,
       R"({}: no header names a column of text; name one "text", or two "prompt" and "response", or rename a file of )"
       "prose to .txt",
       file.name());
}

}  // namespace

void read_documents(const fs::path& path, DocumentSink& sink) {
  using End = DocumentSink::End;
  TextFile file(path);
  Omissions omissions;
  const auto add_record = [&](const Json& record, const std::string& where) {
    const Json document = standard_record(record, where, omissions);
    if (document.is_string()) return sink.add_text(document.get_ref<const std::string&>(), End::kOfRecord);
    return document.is_null() || sink.add_chat(document, where);
  };
  const auto add_part = [&](std::string_view part, bool last) {
    return sink.add_text(part, last ? End::kOfRecord : End::kNotYet);
  };
  const FileFormat format = find_format(file);
  if (format.kind == FileFormat::Kind::kJson) return read_json_records(file, omissions, add_record, add_part);
  if (format.kind == FileFormat::Kind::kTable) return read_table(file, format.delimiter, add_record);
  if (!format.resembles.empty()) {
    warn(R"({} starts like {}, but is read as plain text; to have records read, give each a "text" or "messages")",
         file.name(), format.resembles);
  }
  read_plain_text(file, sink);
}

}  // namespace bitsmith
