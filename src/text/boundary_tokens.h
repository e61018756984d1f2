#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "base/types.h"

namespace bitsmith {

class ChatTemplate;
class Tokenizer;
struct TokenizerConfig;

// Where a model's text begins and where its answers end.
struct BoundaryTokens {
  std::optional<Token> begin;
  std::vector<Token> stops;  // sorted
};

// The one place that decides them, from a folder's configs, its tokenizer and its chat template, which may be null.
// docs/text.md gives the rules.
BoundaryTokens decide_boundary_tokens(const std::filesystem::path& folder, const TokenizerConfig& config,
                                      const Tokenizer& tokenizer, const ChatTemplate* chat_template);
// For a folder whose tokenizer cannot be read: the ids that its configs give, taken on trust.
BoundaryTokens configured_boundary_tokens(const std::filesystem::path& folder);

}  // namespace bitsmith
