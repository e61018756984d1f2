#pragma once

#include <string>

#include "base/json.h"
#include "eval/evaluation.h"

namespace bitsmith {

// A figure that cannot be had, such as the error of a single window, is null.
Json evaluation_json(const Evaluation& evaluation);
// What was scored: "prose.txt, chats.jsonl".
std::string text_description(const Evaluation& evaluation);

// Tables for a terminal, each with its protocol.
std::string evaluation_text(const Evaluation& evaluation);
// The same for the card of the model at this place, which the others are compared with.
std::string evaluation_markdown(const Evaluation& evaluation, size_t own = 1);
// KL against size, as SVG. The evaluation has text. `series`, if given, has an entry for each model after the teacher,
// whose names are then shown as they are.
std::string evaluation_chart(const Evaluation& evaluation, std::span<const std::string> series = {});
// A path's last part, for what will be published. Any other name, such as one on the hub, stays as it is.
std::string published_name(const std::string& name);

}  // namespace bitsmith
