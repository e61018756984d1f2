#pragma once

#include <string_view>

#include "text/jinja/value.h"

// A filter or test that is not supported is an error that names it.
namespace bitsmith::jinja {

// value | name(arguments)
Value apply_filter(std::string_view name, const Value& value, const Arguments& arguments);
// value is name(arguments)
bool apply_test(std::string_view name, const Value& value, const Arguments& arguments);

}  // namespace bitsmith::jinja
