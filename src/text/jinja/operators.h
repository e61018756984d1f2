#pragma once

#include <string_view>

#include "text/jinja/value.h"

namespace bitsmith::jinja {

// + - * / // % ** ~
Value apply_operator(std::string_view symbol, const Value& a, const Value& b);
// == != < <= > >= in, and "not in"
bool compare(std::string_view symbol, const Value& a, const Value& b);
// a.key and a[key]. What is absent is undefined.
Value get_item(const Value& container, const Value& key);
Value get_slice(const Value& sequence, const Value& start, const Value& stop, const Value& step);
// Python's range(), of at most 100,000 numbers as in Jinja's sandbox.
Value make_range(int64_t start, int64_t stop, int64_t step);

}  // namespace bitsmith::jinja
