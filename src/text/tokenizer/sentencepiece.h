#pragma once

#include <string>
#include <string_view>

#include "base/json.h"
#include "text/tokenizer_config.h"

namespace bitsmith {

// The files beside a tokenizer.model, which decide how transformers converts it.
struct SentencePieceContext {
  const Json& model_config;  // config.json
  const Json& settings;      // tokenizer_config.json
  const TokenizerConfig& tokens;
};

// The tokenizer.json that transformers 5 makes of a SentencePiece BPE model. Errors leave the file's name to the
// caller.
std::string convert_sentencepiece(std::string_view proto, const SentencePieceContext& context);

}  // namespace bitsmith
