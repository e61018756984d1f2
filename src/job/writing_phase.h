#pragma once

#include "job/job.h"

namespace bitsmith {

// Has the model of --writer write the text that was not given. A count of 0 means that such text is not wanted. The
// phase fills job.text, and gives `take_held_out` the other text.
JobPhase writing_phase(Job& job, int64_t calibration_tokens, int64_t held_out_tokens,
                       std::function<void(const Sequence&)> take_held_out);

}  // namespace bitsmith
