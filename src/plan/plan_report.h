#pragma once

#include <string>

#include "plan/plan.h"

namespace bitsmith {

// Sizes, the predicted KL and how it was measured: a recipe's notes.
Json plan_summary_json(const Plan& plan);
// The summary, each tensor's figures and the recipe.
Json plan_json(const Plan& plan);
// The sensitivity table and the summary, for a terminal.
std::string plan_text(const Plan& plan);
// An SVG of sensitivity by layer and class, with the bits that were chosen.
std::string plan_chart(const Plan& plan);

}  // namespace bitsmith
