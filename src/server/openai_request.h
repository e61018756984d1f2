#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "engine/prompt.h"

// The body of an OpenAI request, checked and turned into the engine's.
namespace bitsmith {

enum class Endpoint { kChat, kCompletions };

// What a request gets where it says nothing.
struct RequestDefaults {
  Sampling sampling;
  std::optional<int64_t> max_tokens, max_thinking_tokens;
  std::shared_ptr<const Json> template_variables;
};

struct ServedModel {
  std::string name;
  Tokenizer tokenizer;
  std::optional<ChatTemplate> chat_template;
  RequestDefaults defaults;
};

// How the answer is to be written.
struct ResponseStyle {
  Endpoint endpoint = Endpoint::kChat;
  bool stream = false, include_usage = false, logprobs = false;
  bool one_tool_call = false;
  ReplyFormat format;
  std::shared_ptr<const Json> tools;  // null unless calls are to be parsed
};

struct ApiCall {
  Request request;
  ResponseStyle style;
};

// Throws an ApiError, or an Error for bad JSON and for a chat that the template refuses.
ApiCall parse_api_call(Endpoint endpoint, std::string_view body, const ServedModel& model);

}  // namespace bitsmith
