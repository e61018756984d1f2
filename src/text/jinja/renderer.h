#pragma once

#include <ctime>
#include <optional>
#include <stdexcept>
#include <string>

#include "text/jinja/parser.h"
#include "text/jinja/value.h"

namespace bitsmith::jinja {

inline constexpr int kMaxRenderDepth = 300;

// The template called raise_exception.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Call it under a Budget. An Error gives the line. `now`, in UTC, stands in for the clock.
std::string render(const Node& root, Members variables, std::optional<std::time_t> now);

}  // namespace bitsmith::jinja
