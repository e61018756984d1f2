#pragma once

#include "job/job.h"

namespace bitsmith {

// Completes the folder of one output: its card, its chart and bitsmith.json.
void write_card(const Job& job, size_t output);

// Puts the job's evaluation into a finished build's card, chart and bitsmith.json, in place of the one that they have.
void update_card(const Job& job, const CardModel& card);

}  // namespace bitsmith
