#pragma once

#include "job/job.h"

// Ranks must have the same job. Each of these is an error on all of them if one differs from rank 0.
namespace bitsmith {

// The program and its flags. It comes before anything else that they exchange.
void agree_on_command(const Options& options, Team& team);
// By their contents.
void agree_on_scored_models(const Job& job);
void agree_on_text(const Job& job);
// `what` is for the error: "plan".
void agree_on(Team& team, std::string_view what, const std::string& own);

}  // namespace bitsmith
