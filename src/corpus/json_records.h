#pragma once

#include <string>
#include <string_view>

#include "base/function_ref.h"
#include "corpus/field_names.h"
#include "corpus/text_file.h"

namespace bitsmith {

// Gets a record and "FILE, line N". It returns false to stop.
using RecordVisitor = FunctionRef<bool(const Json&, const std::string&)>;
// Gets the next part of a text, and whether that ends it. It returns false to stop.
using TextVisitor = FunctionRef<bool(std::string_view, bool)>;

// Knows a record, in files whose records are neither texts nor chats.
using RecordTest = bool (*)(const Json&);

// Reads JSON values that follow each other, however they are indented. A list, bare or in a wrapper such as
// {"data": [...]}, gives its items; one of turns gives itself. So does every list of an object of lists. Past
// kMaxRecordBytes, a text goes to `long_text` in parts, and a list of turns is cut into several.
void read_json_records(TextFile& file, Omissions& omissions, RecordVisitor record, TextVisitor long_text,
                       RecordTest is_record = nullptr);

// The length of the JSON value that starts `text`, by its quotes and brackets alone; npos if it does not end there.
size_t json_value_length(std::string_view text);

}  // namespace bitsmith
