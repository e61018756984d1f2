#pragma once

#include <string>

#include "base/error.h"

namespace bitsmith::testing {

// The message of the Error that `action` throws, or a text that no test expects.
template <class Action>
std::string error_of(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "<no error was thrown>";
}

}  // namespace bitsmith::testing
