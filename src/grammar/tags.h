#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

// The parts of XGrammar's structural tags, which describe a whole reply in JSON.
namespace bitsmith::tags {

Json text(std::string_view value);
Json regex(std::string_view pattern);
// Any text that holds none of these.
Json any_text(const std::vector<std::string_view>& excluded = {});
// Some characters, none of them '<' or a control character, and then `end`, which starts with one of those.
Json counted_text(int64_t least, int64_t most, std::string_view end);
Json sequence(std::vector<Json> parts);
Json one_of(std::vector<Json> options);
Json optional(Json part);
Json any_number_of(Json part);
// A value of a narrowed schema, in one of XGrammar's styles.
Json value(Json schema, std::string_view style = "json");
// Free text without `excluded`, in which any of `openings` must be followed by `then`. Unless it loops, that ends it.
Json text_with(const std::vector<std::string_view>& openings, const Json& then, bool loops,
               const std::vector<std::string_view>& excluded);

// XGrammar's grammar for a string with a length lets control characters through, which is not JSON, and has no escapes.
// This mends such strings in the EBNF of a whole reply.
std::string mend_counted_strings(std::string_view ebnf);

}  // namespace bitsmith::tags
