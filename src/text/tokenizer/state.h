#pragma once

#include <map>
#include <string>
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
  std::map<std::string, std::string> named_tokens;  // "bos_token" to "<s>"
  BoundaryTokens boundaries;
};

}  // namespace bitsmith
