#pragma once

#include "base/json.h"
#include "grammar/automaton.h"

namespace bitsmith {

// The spellings, without an exponent, of the numbers that keep to a schema's bounds and multipleOf. It throws
// Unenforceable if there are none. With multipleOf, `whole` must be set.
Automaton number_automaton(const Json& schema, bool whole);

// Whether the JSON parser may have rounded a whole number in this value, which 64 bits could not hold.
bool may_have_lost_digits(const Json& value);

}  // namespace bitsmith
