#pragma once

#include "workflow/build_job.h"

namespace bitsmith {

// Completes the folder of one build of a finished result: the card, the chart and bitsmith.json. `record` holds what
// that file says of the source and the command.
void write_proven_card(const BuildResult& result, const BuiltModel& build, const Json& record, const fs::path& folder,
                       const fs::path& source_folder);

}  // namespace bitsmith
