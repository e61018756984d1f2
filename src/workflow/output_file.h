#pragma once

#include <string_view>

#include "base/file.h"

namespace bitsmith {

// Finds, before any long work, what would keep a single result file from being written. `flag` named it.
void check_output_file(const fs::path& path, std::string_view flag, bool overwrite);

}  // namespace bitsmith
