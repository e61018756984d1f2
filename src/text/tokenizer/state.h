#pragma once

#include <optional>
#include <vector>

#include "text/boundary_tokens.h"
#include "text/tokenizer.h"
#include "text/tokenizer/tokenizer_file.h"

namespace bitsmith {

struct Tokenizer::State {
  State(std::string json, std::string_view name, const DeclaredTokens& declared);

  TokenizerParts parts;
  TokenTable added;  // the added tokens that the model's own vocabulary lacks
  AddedTokenFinder raw_finder, normalized_finder;
  TokenStrings bytes;
  std::vector<bool> special;
  std::optional<Token> bos, eos;
  BoundaryTokens boundaries;
};

}  // namespace bitsmith
