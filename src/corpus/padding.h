#pragma once

#include "base/json.h"

namespace bitsmith {

// Parquet and Arrow give each object the keys of all others in its place, as nulls, and an export to JSONL keeps them.
// A template would print those in the tools and the calls.

// Whether a record has a null where no one writes one. A null content, default or argument may be meant.
bool is_padded(const Json& record);

// Takes the nulls out of a chat's tools and calls, but for a required argument and the default of a nullable one.
void remove_padding(Json& chat);

}  // namespace bitsmith
