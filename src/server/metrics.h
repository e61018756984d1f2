#pragma once

#include <map>
#include <string>

#include "server/engine_thread.h"

namespace bitsmith {

// Prometheus's text format. `responses` counts by HTTP status.
std::string format_metrics(const EngineStatistics& engine, const std::map<int, int64_t>& responses);

}  // namespace bitsmith
