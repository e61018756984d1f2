#pragma once

#include <string>

#include "base/json.h"
#include "eval/evaluation.h"

namespace bitsmith {

// A figure that cannot be had, such as the error of a single window, is null.
Json evaluation_json(const Evaluation& evaluation);
// Tables for a terminal, each with its protocol.
std::string evaluation_text(const Evaluation& evaluation);
// The same for a model card.
std::string evaluation_markdown(const Evaluation& evaluation);
// KL against size, as SVG. The evaluation has text.
std::string evaluation_chart(const Evaluation& evaluation);

}  // namespace bitsmith
