#pragma once

#include <string>
#include <vector>

namespace bitsmith {

// Runs one command inside another program: it returns what it would print as its result, and throws its errors.
std::string run_command(const std::vector<std::string>& arguments);

}  // namespace bitsmith
