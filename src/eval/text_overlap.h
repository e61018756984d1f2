#pragma once

#include <span>

#include "eval/passages.h"

namespace bitsmith {

// The share of the first `count` passages' tokens that lie in a long run which `seen` has too.
double share_also_in(const Passages& passages, int64_t count, std::span<const Sequence> seen);

}  // namespace bitsmith
