#pragma once

#include "base/team.h"

namespace bitsmith {

// The processes that mlx.launch started together with this one, or else a lone rank. The first call connects them.
Team& launched_team();

}  // namespace bitsmith
