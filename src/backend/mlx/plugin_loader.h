#pragma once

#include "backend/mlx/plugin_api.h"
#include "base/file.h"

namespace bitsmith {

// Where to look first; for the Python package. The variable BITSMITH_PLUGIN names another file, or `none`.
void set_plugin_folder(fs::path folder);

// Empty if none is installed.
fs::path find_plugin();

// Loads it for good. It is an error if there is none, or if it or its libmlx is of another version.
const plugin::Api& load_plugin();

}  // namespace bitsmith
