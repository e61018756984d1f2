#pragma once

#include <string_view>

#include "base/json.h"

namespace bitsmith {

// Prose, or an object with a field of text.
bool is_text_or_record(const Json& value);

// False for the names of a record's labels, options and the like, under which only a list of prose or records counts.
bool may_list_records(std::string_view name);

// Whether a value is a list of texts or records and not of turns, or an object with such a list at any depth.
bool holds_records(std::string_view name, const Json& value);

// What a JSON object is that stands alone in its file.
enum class LoneObject {
  kRecord,
  kLists,    // of records: by split, category or language
  kColumns,  // lists of one length, which side by side are the records, as Dataset.to_dict gives them
};
LoneObject classify_lone_object(const Json& object);

}  // namespace bitsmith
