#pragma once

#include <set>
#include <string>

#include "base/json.h"

// What two JSON schemas have in common. Both are objects without $ref or allOf at the top.
namespace bitsmith {

// Whether the keyword restricts a value. Others, known or not, are annotations.
bool is_assertion(const std::string& keyword);

// JSON Schema's names for the types that the schema allows. "integer" is there wherever "number" is.
std::set<std::string> allowed_types(const Json& schema);

// The values of const or enum that are of an allowed type, as an array. Null if it has neither.
Json listed_values(const Json& schema);

// Makes `schema` ask for all that `other` does too. Throws Unenforceable if one schema cannot say that.
void merge_schema(Json& schema, const Json& other);

}  // namespace bitsmith
