#pragma once

#include <memory>
#include <optional>
#include <string>

#include "engine/prompt.h"
#include "grammar/grammar.h"

namespace bitsmith {

// What a request gets where it says nothing.
struct RequestDefaults {
  Sampling sampling;
  std::optional<int64_t> max_tokens, max_thinking_tokens;
  std::shared_ptr<const Json> template_variables;
};

// Takes the publisher's sampling settings and answer length from generation_config.json.
void read_generation_config(const std::filesystem::path& folder, RequestDefaults& defaults);

struct ServedModel {
  std::string name;
  Tokenizer tokenizer;
  std::optional<ChatTemplate> chat_template;
  RequestDefaults defaults;
  bool allow_markers = false;
  GrammarCompiler grammars{tokenizer};
};

}  // namespace bitsmith
