#pragma once

#include "backend/backend.h"
#include "base/json.h"
#include "job/options.h"

namespace bitsmith {

// Runs the command of the options: prices its steps, refuses or prints the price, and runs them. No output appears
// before all are done, and after a kill the same command goes on from where it was.
// Returns {"json": the value for --json, "text": the tables for a terminal}. If the back end has joined other ranks,
// all must make the same call, and all get rank 0's result.
Json run_job(Options& options, Backend& backend);

}  // namespace bitsmith
