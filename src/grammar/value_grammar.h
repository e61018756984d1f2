#pragma once

#include <string>

#include "grammar/schema.h"

namespace bitsmith {

// EBNF for the values of a part of a narrowed schema, as JSON or with `options.quote` as Gemma writes them.

std::string value_grammar(const Json& schema, const Json& definitions, const SchemaOptions& options, SchemaSet& set);

// The same for a string that stands as it is, with no quotes around it.
std::string raw_string_grammar(const Json& schema, const SchemaOptions& options, SchemaSet& set);

}  // namespace bitsmith
