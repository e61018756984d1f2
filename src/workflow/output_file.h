#pragma once

#include <string_view>

#include "checkpoint/inputs.h"

namespace bitsmith {

// Finds, before any long work, what would keep a single result file from being written. `flag` named it.
// Returns the path to write, with its links followed.
fs::path check_output_file(const fs::path& path, std::string_view flag, const Inputs& inputs, bool overwrite);

}  // namespace bitsmith
