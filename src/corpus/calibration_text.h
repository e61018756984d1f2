#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "model/layer_sweep.h"

namespace bitsmith {

inline constexpr int64_t kMaxCalibrationTokens = 16'777'216;

struct CalibrationRequest {
  std::vector<fs::path> files;  // none: the model writes its own text
  int64_t tokens = 0;           // 0: default_calibration_tokens
  int64_t max_memory = 0;       // 0: no limit
  bool given = false;           // the caller has the text already, so getting it takes no memory
};

// The longest sequence in a text of this many tokens.
int64_t sequence_limit(const ModelConfig& config, int64_t tokens);

// Four tokens for each input of an average expert, and at least 32,768.
int64_t default_calibration_tokens(const ModelConfig& config);

// Sequences of unequal length, with no padding. Files get equal shares, and each share is spread over its file.
// Writing text is slow, so it is kept in the ResultCache at `cache_folder`, if that is given.
std::vector<Sequence> calibration_text(const ModelFiles& source, const CalibrationRequest& request, Backend& backend,
                                       const fs::path& cache_folder = {});

// What calibration_text holds at its peak. Reads headers only. It is an error if request.max_memory is too little.
int64_t estimate_text_memory(const ModelFiles& source, const CalibrationRequest& request);

// How many of `tokens` the teacher follows. A sparse model needs so many only for its routed experts, which each see
// a small share of them, and which do not need the teacher.
int64_t teacher_tokens(const ModelConfig& config, int64_t tokens);
// The leading sequences that fit in `tokens`, and at least one.
std::span<const Sequence> first_tokens(std::span<const Sequence> text, int64_t tokens);

int64_t token_count(std::span<const Sequence> sequences);
// SHA-256 of the tokens and of where the sequences end.
std::string text_fingerprint(std::span<const Sequence> sequences);

// What the model is asked when it writes its own text.
std::span<const std::string_view> calibration_prompts();

}  // namespace bitsmith
