#pragma once

#include <vector>

#include "calibrate/layer_work.h"
#include "calibrate/token_sample.h"
#include "quant/head_feedback.h"

namespace bitsmith {

// By slot, the feedback within each head of the branch's queries and keys, from the student's rows. All are empty if
// the block has no such heads.
std::vector<std::vector<HeadFeedback>> attention_heads(const LayerWork& work, const Branch& branch,
                                                       const TokenSample& sample);

}  // namespace bitsmith
