#pragma once

#include <string>
#include <vector>

#include "corpus/text_reader.h"

namespace bitsmith {

// The text that comes with bitsmith, in a model's tokens. Chats go through its template, and a preamble that the
// template gives every chat is kept once.

// Stands for that text in a list of files.
inline constexpr std::string_view kShippedText = "builtin";
// Scores of two versions cannot be compared. A test holds each version to its hash.
inline constexpr int kEvaluationTextVersion = 1;

// At least `tokens`, if there are that many, in pieces of up to `piece_tokens`. Any first few pieces have each kind of
// text in its share, and come from as many documents as they can.
std::vector<Sequence> sample_shipped_calibration(TextReader& reader, int64_t tokens, int64_t piece_tokens);

struct KindOfText {
  std::string name;
  std::vector<Sequence> windows;
};

// Windows of `context` tokens: all of them, or an equal number of each kind, spread over it, up to `max_tokens` in all.
// If a window is longer than some kind, the kinds are run together as one.
std::vector<KindOfText> shipped_evaluation_windows(TextReader& reader, int64_t context, int64_t max_tokens);

}  // namespace bitsmith
