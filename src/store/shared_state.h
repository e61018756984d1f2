#pragma once

#include "base/team.h"
#include "store/row_store.h"
#include "store/step_folder.h"

// Only rank 0 keeps work between runs. These give the other ranks what it has.
namespace bitsmith {

Json from_first_rank(Team& team, const Json& own);
// The store has one shape on all ranks.
void broadcast_rows(Team& team, RowStore& store);
// Makes each rank's folder what rank 0's is, with its saved state, so that all resume from the same point.
void broadcast_step(Team& team, const StepFolder& folder);

}  // namespace bitsmith
