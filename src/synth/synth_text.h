#pragma once

#include "base/file.h"
#include "base/types.h"

namespace bitsmith {

inline constexpr Token kSynthEndOfText = 256, kSynthEndOfTurn = 258;
inline constexpr int kMinSynthVocab = 259;

// Writes tokenizer.json, tokenizer_config.json, chat_template.jinja and generation_config.json.
// Ids below 256 are bytes, three markers follow, and short runs of letters fill the rest of the vocabulary.
void write_synth_tokenizer(const fs::path& folder, int vocab);

}  // namespace bitsmith
