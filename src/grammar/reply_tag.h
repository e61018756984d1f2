#pragma once

#include <optional>
#include <string>

#include "grammar/grammar.h"
#include "grammar/schema.h"

namespace bitsmith {

// The structural tag of a whole reply, as JSON text: any thinking, then content or calls in the model's own syntax.
// Nothing if the rules allow any reply.
std::optional<std::string> reply_tag(const OutputRules& rules, const ReplyFormat& format, SchemaSet& set);

}  // namespace bitsmith
