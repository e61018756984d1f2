#include "engine/prompt.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/utf8.h"

namespace bitsmith {

namespace {

// Templates rewrite the start of an answer once it is history, so the next turn shares only what comes before it.
int64_t generation_prompt_tokens(const Tokenizer& tokenizer, std::string_view prompt, std::string_view history) {
  size_t shared = std::ranges::mismatch(prompt, history).in1 - prompt.begin();
  while (shared < prompt.size() && is_utf8_continuation(prompt[shared])) --shared;
  return std::ssize(tokenizer.encode(prompt.substr(shared)));
}

std::optional<ThinkingLimit> make_thinking_limit(const Tokenizer& tokenizer, const ReplyFormat& format,
                                                 int64_t max_tokens) {
  if (!format.has_reasoning && !format.starts_in_reasoning) return std::nullopt;
  const ThinkTags& tags = format.think;
  // An opening tag is one token, or starts with one and goes on with the name of a channel.
  const std::optional<Token> close = tokenizer.find_token(tags.close);
  const std::string_view first = tags.open.substr(0, tags.open.find_first_of(">]") + 1);
  const std::optional<Token> open = tokenizer.find_token(first);
  if (!open || !close) {
    fail(ErrorKind::kInput, "max_thinking_tokens needs {} and {} to be single tokens, and in this model they are not",
         first, tags.close);
  }
  std::vector<Token> opening = first == tags.open ? std::vector{*open} : tokenizer.encode(tags.open);
  const Token last = opening.back();
  opening.pop_back();
  return ThinkingLimit{max_tokens, last, *close, format.starts_in_reasoning, tokenizer.encode(tags.ending), opening};
}

}  // namespace

Vocabulary make_vocabulary(const Tokenizer& tokenizer, const ModelConfig& config) {
  Vocabulary vocabulary{&tokenizer, config.eos_tokens};
  for (const Token token : tokenizer.stop_tokens()) vocabulary.stop_tokens.push_back(token);
  return vocabulary;
}

ChatRequest make_chat_request(const Tokenizer& tokenizer, const ChatTemplate& chat_template, const Json& messages,
                              ChatOptions options, std::optional<int64_t> max_thinking_tokens) {
  Json variables = options.variables != nullptr ? *options.variables : Json::object();
  if (tokenizer.find_token(ThinkTags().open)) variables.emplace("enable_thinking", true);
  options.variables = &variables;

  const std::string prompt = chat_template.render(messages, options);
  ChatRequest chat{{.prompt = tokenizer.encode(prompt)}, detect_reply_format(chat_template.source(options), prompt)};
  if (options.add_generation_prompt && !options.continue_final_message) {
    options.add_generation_prompt = false;
    chat.request.reusable_tokens = std::ssize(chat.request.prompt) -
                                   generation_prompt_tokens(tokenizer, prompt, chat_template.render(messages, options));
  }
  if (max_thinking_tokens) {
    if (*max_thinking_tokens < 0) fail(ErrorKind::kInput, "max_thinking_tokens is negative; give 0 or more");
    chat.request.thinking_limit = make_thinking_limit(tokenizer, chat.format, *max_thinking_tokens);
  }
  return chat;
}

ChatRequest make_chat_request(const Tokenizer& tokenizer, const ChatTemplate& chat_template,
                              const std::vector<ChatMessage>& messages, const ChatOptions& options,
                              std::optional<int64_t> max_thinking_tokens) {
  Json list = Json::array();
  for (const ChatMessage& message : messages) list.push_back({{"role", message.role}, {"content", message.content}});
  return make_chat_request(tokenizer, chat_template, list, options, max_thinking_tokens);
}

std::shared_ptr<const Json> parse_template_variables(std::string_view text, std::string_view flag) {
  try {
    Json variables = parse_json(text, flag);
    if (!variables.is_object()) fail(ErrorKind::kInput, "{}: not a JSON object", flag);
    return std::make_shared<const Json>(std::move(variables));
  } catch (const Error& error) {
    fail(ErrorKind::kUsage, R"({}; write it as '{{"enable_thinking": false}}')", error.what());
  }
}

}  // namespace bitsmith
