#pragma once

#include "base/json.h"
#include "grammar/pattern.h"

// The keywords of strings and numbers, narrowed as grammar/schema.h describes. These throw Unenforceable.
namespace bitsmith {

// A larger maxLength or maxItems counts as this.
inline constexpr int kMaxSchemaCount = 100'000;

// Sets `pattern_size` if the string has places that must each be compiled.
Json narrow_string(const Json& schema, Spelling spelling, int64_t& pattern_size);
Json narrow_integer(const Json& schema);
Json narrow_number(const Json& schema);

// A keyword such as minItems, if it is there.
std::optional<int64_t> count_keyword(const Json& schema, const std::string& key);

}  // namespace bitsmith
