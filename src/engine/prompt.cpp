#include "engine/prompt.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/function_ref.h"
#include "base/utf8.h"
#include "engine/snapshot.h"
#include "text/chat_prompt.h"
#include "text/tool_history.h"

namespace bitsmith {

namespace {

// Tokenizing takes many times a text's size in memory, so a long one is first counted in pieces.
void refuse_if_far_too_long(std::string_view text, int64_t context,
                            FunctionRef<std::vector<Token>(std::string_view)> encode) {
  constexpr size_t kPieceBytes = 16'384;
  constexpr int64_t kTokensAddedByCut = 64;  // at most, with room to spare
  if (std::ssize(text) < context || !is_valid_utf8(text)) return;
  int64_t tokens = 0, cuts = 0;
  for (size_t start = 0, end = 0; text.size() - start > kPieceBytes; start = end) {
    for (end = start + kPieceBytes; is_utf8_continuation(text[end]);) --end;
    tokens += std::ssize(encode(text.substr(start, end - start)));
    if (tokens - ++cuts * kTokensAddedByCut >= context) {
      throw PromptTooLong(tokens * std::ssize(text) / static_cast<int64_t>(end), context, true);
    }
  }
}

// The start of another chat with the same system messages.
Json other_chat(const Json& messages) {
  Json other = Json::array();
  for (const Json& message : messages) {
    if (message.at("role") != "system" && message.at("role") != "developer") break;
    other.push_back(message);
  }
  other.push_back({{"role", "user"}, {"content", "\x01"}});
  return other;
}

// Nothing if the tags are not tokens.
std::optional<ThinkingLimit> make_thinking_limit(const Tokenizer& tokenizer, const ReplyFormat& format,
                                                 int64_t max_tokens) {
  const ThinkTags& tags = format.think;
  // An opening tag is one token, or starts with one and goes on with the name of a channel.
  const std::optional<Token> close = tokenizer.find_token(tags.close);
  const std::string_view first = tags.open.substr(0, tags.open.find_first_of(">]") + 1);
  const std::optional<Token> open = tokenizer.find_token(first);
  if (!open || !close) return std::nullopt;
  std::vector<Token> opening = first == tags.open ? std::vector{*open} : tokenizer.encode(tags.open);
  const Token last = opening.back();
  opening.pop_back();
  return ThinkingLimit{max_tokens, last, *close, format.starts_in_reasoning, tokenizer.encode(tags.ending), opening};
}

}  // namespace

Vocabulary make_vocabulary(const Tokenizer& tokenizer) {
  return {&tokenizer, {tokenizer.stop_tokens().begin(), tokenizer.stop_tokens().end()}};
}

PromptTooLong::PromptTooLong(int64_t prompt_tokens, int64_t context_tokens, bool is_estimate)
    : Error(ErrorKind::kInput,
            fmt::format("the prompt has {}{} tokens, but the context holds {} with the answer; shorten the prompt",
                        is_estimate ? "about " : "", prompt_tokens, context_tokens)),
      tokens(prompt_tokens),
      context(context_tokens),
      estimated(is_estimate) {}

std::vector<Token> encode_prompt(const Tokenizer& tokenizer, std::string_view text, int64_t context) {
  refuse_if_far_too_long(text, context, [&](std::string_view piece) { return tokenizer.encode(piece); });
  return tokenizer.encode(text, AddSpecial::kYes);
}

ChatRequest make_chat_request(const Tokenizer& tokenizer, const ChatTemplate& chat_template, const Json& messages,
                              ChatOptions options, std::optional<int64_t> max_thinking_tokens,
                              const PromptOptions& prompt_options) {
  if (max_thinking_tokens.value_or(0) < 0) fail(ErrorKind::kInput, "max_thinking_tokens is negative; give 0 or more");
  const std::string& source = chat_template.source(options);
  Json variables = options.variables != nullptr ? *options.variables : Json::object();
  std::optional<int64_t> thinking_tokens = max_thinking_tokens;
  if (const std::optional<Effort> effort = prompt_options.effort) {
    variables.emplace("enable_thinking", effort != Effort::kNone);
    if (const auto nearest = nearest_effort(source, *effort)) {
      for (const std::string_view name : kEffortVariables) variables.emplace(std::string(name), effort_name(*nearest));
    }
    if (!thinking_tokens) thinking_tokens = effort_limit(source, *effort);
  }
  if (tokenizer.find_token(ThinkTags().open)) variables.emplace("enable_thinking", true);
  options.variables = &variables;

  const ChatPrompter prompter(tokenizer, chat_template, options, prompt_options.allow_markers);
  const std::string prompt = prompter.render(messages, options);
  refuse_if_far_too_long(prompt, prompt_options.context,
                         [&](std::string_view piece) { return prompter.encode(piece); });
  ChatRequest chat{{.prompt = prompter.encode(prompt)}, detect_reply_format(source, prompt, &tokenizer)};
  Request& request = chat.request;
  if (options.tools != nullptr) {
    chat.format.tool_syntax = HistoryMender(chat_template.history_mends(options), source).taught_syntax();
  }

  if (options.add_generation_prompt && !options.continue_final_message) {
    options.add_generation_prompt = false;
    // How many bytes of the prompt another chat's would start with.
    const auto shared_bytes = [&](const Json& other) {
      const std::string text = prompter.render(other, options);
      size_t shared = std::ranges::mismatch(prompt, text).in1 - prompt.begin();
      while (shared < prompt.size() && is_utf8_continuation(prompt[shared])) --shared;
      return shared;
    };
    // Templates rewrite the start of an answer once it is history, so the next turn shares only what comes before it.
    // That start is short, so it is tokenized again and not the history.
    const int64_t opening = std::ssize(prompter.encode(prompt.substr(shared_bytes(messages))));
    request.reusable_tokens = std::max<int64_t>(std::ssize(request.prompt) - opening, 0);
    if (const Json other = other_chat(messages); other.size() > 1 || options.tools != nullptr) {
      request.shared_prefixes = {shared_length(request.prompt, prompter.encode(prompt.substr(0, shared_bytes(other))))};
    }
  }
  if (thinking_tokens && (chat.format.has_reasoning || chat.format.starts_in_reasoning)) {
    request.thinking_limit = make_thinking_limit(tokenizer, chat.format, *thinking_tokens);
    if (!request.thinking_limit && max_thinking_tokens) {
      fail(ErrorKind::kInput, "max_thinking_tokens needs {} and {} to be single tokens, and in this model they are not",
           chat.format.think.open, chat.format.think.close);
    }
  }
  return chat;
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
