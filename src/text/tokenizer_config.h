#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/tokenizer/added_tokens.h"

// What the small files beside tokenizer.json say. Any of them may be absent.
namespace bitsmith {

struct TokenizerConfig {
  std::map<std::string, std::string> named_tokens;    // "bos_token" to "<s>"
  std::map<std::string, std::string> chat_templates;  // by name: "default", "tool_use"
  std::string template_file;                          // where they came from
  DeclaredTokens declared_tokens;
  std::vector<std::string> end_tokens;  // each file's eos_token
};

TokenizerConfig read_tokenizer_config(const std::filesystem::path& folder);

// Every eos_token_id in a config.json or generation_config.json.
std::vector<Token> read_end_tokens(const std::filesystem::path& path);

// As tokenizer.json lists it.
SortedJson added_token_entry(const AddedToken& token, Token id);

}  // namespace bitsmith
