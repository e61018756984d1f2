#pragma once

#include <memory>
#include <optional>

#include "engine/engine.h"
#include "text/chat_template.h"
#include "text/reply_parser.h"
#include "text/tokenizer.h"

// From a model's text files and a chat to what the engine takes.
namespace bitsmith {

// The stop tokens are those of the tokenizer and of the model's config together. It borrows the tokenizer.
Vocabulary make_vocabulary(const Tokenizer& tokenizer, const ModelConfig& config);

struct ChatRequest {
  Request request;  // with the prompt, its reusable start and any thinking limit
  ReplyFormat format;
};

// As in mlx-lm, enable_thinking is on for a model that can think, unless the variables say otherwise.
ChatRequest make_chat_request(const Tokenizer& tokenizer, const ChatTemplate& chat_template, const Json& messages,
                              ChatOptions options = {}, std::optional<int64_t> max_thinking_tokens = {});
ChatRequest make_chat_request(const Tokenizer& tokenizer, const ChatTemplate& chat_template,
                              const std::vector<ChatMessage>& messages, const ChatOptions& options = {},
                              std::optional<int64_t> max_thinking_tokens = {});

// A JSON object for ChatOptions::variables. `flag` names the argument in an error.
std::shared_ptr<const Json> parse_template_variables(std::string_view text, std::string_view flag);

}  // namespace bitsmith
