#pragma once

#include "job/job.h"

namespace bitsmith {

// Before the working steps: sets the device's budget, and Job::reserved_memory and Job::bulk_memory_limit.
void reserve_memory(Job& job);

}  // namespace bitsmith
