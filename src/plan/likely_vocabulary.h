#pragma once

#include "eval/head_scores.h"

namespace bitsmith {

// Nearly all of a short text's probability lies on a small part of a large vocabulary, so probes are scored on that.
int64_t likely_vocabulary_size(int64_t vocabulary);
// The rows of the head whose tokens have the most probability over all of `model.rows`, in the head's order.
RowBuffer likely_head_rows(const HeadInput& model, Backend& backend);
// What that holds beside its result.
int64_t likely_head_scratch_bytes(int64_t vocabulary, int64_t rows);

}  // namespace bitsmith
