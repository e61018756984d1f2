#pragma once

#include <memory>
#include <optional>

#include "base/error.h"
#include "engine/engine.h"
#include "text/chat_template.h"
#include "text/effort.h"
#include "text/reply_parser.h"
#include "text/tokenizer.h"

// From a model's text files and a chat to what the engine takes.
namespace bitsmith {

// It borrows the tokenizer.
Vocabulary make_vocabulary(const Tokenizer& tokenizer);

// A prompt leaves no room for an answer. The count of a very long one is an estimate.
struct PromptTooLong : Error {
  PromptTooLong(int64_t prompt_tokens, int64_t context_tokens, bool is_estimate = false);

  int64_t tokens, context;
  bool estimated;
};

// A plain prompt, with the tokenizer's begin token. One far past the context is refused before it is tokenized whole.
std::vector<Token> encode_prompt(const Tokenizer& tokenizer, std::string_view text, int64_t context);

struct PromptOptions {
  bool allow_markers = false;   // markers that a message holds, such as <|im_end|>, become their tokens
  int64_t context = INT64_MAX;  // as in encode_prompt()
  // Goes to a template that reads it. A low one that the template lacks becomes a limit on thinking.
  std::optional<Effort> effort;
};

struct ChatRequest {
  Request request;  // with the prompt, its reusable starts and any thinking limit
  ReplyFormat format;
};

// As in mlx-lm, enable_thinking is on for a model that can think, unless the variables say otherwise.
ChatRequest make_chat_request(const Tokenizer& tokenizer, const ChatTemplate& chat_template, const Json& messages,
                              ChatOptions options = {}, std::optional<int64_t> max_thinking_tokens = {},
                              const PromptOptions& prompt_options = {});

// A JSON object for ChatOptions::variables. `flag` names the argument in an error.
std::shared_ptr<const Json> parse_template_variables(std::string_view text, std::string_view flag);

}  // namespace bitsmith
