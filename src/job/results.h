#pragma once

#include "job/job.h"

namespace bitsmith {

// What a job that has run, or a dry run, prints: {"json": the value for --json, "text": the tables for a terminal}.
Json job_result(const Job& job);

}  // namespace bitsmith
