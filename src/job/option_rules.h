#pragma once

#include "job/job.h"

namespace bitsmith {

// Refuses options that do not go together, and fills the job's recipe, overrides, type and outputs. No model is needed.
void apply_option_rules(Job& job);

// Refuses a recipe or chart that could not be written, or would replace an input.
void check_result_files(const Job& job);
// The same for --update-card, before the scored models count as inputs.
void check_cards(const Job& job);

// Whether `eval --update-card` writes into this model, named as the user gave it.
bool takes_card(const Options& options, const std::string& model);

}  // namespace bitsmith
