#pragma once

#include "backend/mlx/plugin_api.h"

namespace bitsmith {

// Runs one small call of each kind on the device and on the CPU. It is an error if they differ.
void check_device(const plugin::Api& api, bool gpu);

}  // namespace bitsmith
