#pragma once

#include <string_view>
#include <vector>

#include "base/json.h"

// The parts of XGrammar's structural tags, which describe a whole reply in JSON.
namespace bitsmith::tags {

Json text(std::string_view value);
Json ebnf(std::string_view grammar);
Json regex(std::string_view pattern);
// Any text that holds none of these.
Json any_text(const std::vector<std::string_view>& excluded = {});

Json sequence(std::vector<Json> parts);
Json one_of(std::vector<Json> options);
Json optional(Json part);
Json any_number_of(Json part);

// Free text without `excluded`, in which any of `openings` must be followed by `then`. Unless it loops, that ends it.
Json text_with(const std::vector<std::string_view>& openings, const Json& then, bool loops,
               const std::vector<std::string_view>& excluded);

}  // namespace bitsmith::tags
