#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/pre_tokenizer.h"

namespace bitsmith {

// How token names become text. The first four act on each name, in this order; the rest on the start of a text.
struct DecoderRules {
  bool joins_with_spaces = false;
  bool spelled_bytes = false;
  std::string space_mark;
  bool byte_fallback = false;
  int strip_spaces = 0;
  bool first_token_loses_spaces = false;
};

// What a tokenizer.json says.
struct TokenizerParts {
  std::vector<AddedToken> added_tokens;
  Normalizer normalizer;
  std::vector<PreTokenizerStep> pre_tokenizer;
  BpeModel model;
  std::vector<Token> prefix, suffix;  // the post-processor's frame
  DecoderRules decoder;
};

// A part that is not supported is an error that names it. The errors leave the file's name to the caller.
TokenizerParts parse_tokenizer_parts(std::string json, const DeclaredTokens& declared);

}  // namespace bitsmith
