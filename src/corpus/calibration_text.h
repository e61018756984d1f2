#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "model/layer_sweep.h"

namespace bitsmith {

// The longest sequence in a text of this many tokens.
int64_t sequence_limit(const ModelConfig& config, int64_t tokens);

// Four tokens for each input of an average expert, and at least 32,768.
int64_t default_calibration_tokens(const ModelConfig& config);

// Sequences of unequal length, with no padding. Files get equal shares, and each share is spread over its file.
// kShippedText counts as one.
std::vector<Sequence> read_calibration_text(const ModelFiles& source, std::span<const std::string> files,
                                            int64_t tokens);

// How many of `tokens` the teacher follows. A sparse model needs so many only for its routed experts, which each see
// a small share of them, and which do not need the teacher.
int64_t teacher_tokens(const ModelConfig& config, int64_t tokens);
// The leading sequences that fit in `tokens`, and at least one.
std::span<const Sequence> first_tokens(std::span<const Sequence> text, int64_t tokens);

int64_t token_count(std::span<const Sequence> sequences);
// SHA-256 of the tokens and of where the sequences end.
std::string text_fingerprint(std::span<const Sequence> sequences);

}  // namespace bitsmith
