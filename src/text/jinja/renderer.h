#pragma once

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

// Call it under a Budget. An Error gives the line.
std::string render(const Node& root, Members variables);

}  // namespace bitsmith::jinja
