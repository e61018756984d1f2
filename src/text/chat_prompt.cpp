#include "text/chat_prompt.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "text/guard.h"
#include "text/tool_calls.h"
#include "text/tool_history.h"

namespace bitsmith {

namespace {

// An agent keeps a call that a token limit cut, and sends it back on every later turn.
Json whole_arguments(std::string_view text) {
  size_t last_comma = 0;
  JsonPosition position;
  int64_t lists = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    position.advance(text[at]);
    if (position.in_string()) continue;
    lists += text[at] == '[' ? 1 : text[at] == ']' ? -1 : 0;
    if (text[at] == ',' && position.depth() == 1 && lists == 0) last_comma = at;
  }
  const Json members = try_parse_json(std::string(text.substr(0, last_comma)) + "}").value_or(Json());
  return members.is_object() ? members : Json::object();
}

void mend_arguments(Json& message) {
  if (!message.contains("tool_calls") || !message["tool_calls"].is_array()) return;
  for (Json& call : message["tool_calls"]) {
    Json& function = function_of(call);
    if (!function.contains("arguments") || !function["arguments"].is_string()) continue;
    Json& arguments = function["arguments"];
    const std::string& text = arguments.get_ref<const std::string&>();
    if (!try_parse_json(text).value_or(Json()).is_object()) arguments = dump_json(whole_arguments(text));
  }
}

void replace_unreadable_parts(Json& message) {
  if (!member_or_null(message, "content").is_array()) return;
  Json& parts = message["content"];
  for (Json& part : parts) {
    const Json& type = member_or_null(part, "type");
    if (part.contains("text") || !type.is_string() || type == "text") continue;
    const Json& refusal = member_or_null(part, "refusal");
    const std::string line = unreadable_block(type.get<std::string>());
    part = {{"text", refusal.is_string()
                         ? refusal
                         : Json((&part == &parts.front() ? "" : "\n") + line + (&part == &parts.back() ? "" : "\n"))}};
  }
}

// A chat without them needs no probing.
bool involves_tools(const Json& messages, const ChatOptions& options) {
  return (options.tools != nullptr && !options.tools->empty()) ||
         std::ranges::any_of(messages, [](const Json& message) {
           return message.at("role") == "tool" || message.contains("tool_calls");
         });
}

// Some templates refuse a late system message, some drop it, and some move it to the top, which spoils the cache.
bool keeps_late_system(const ChatTemplate& chat_template, const ChatOptions& options) {
  try {
    const std::string prompt =
        chat_template.render(std::vector<ChatMessage>{{"user", "a"}, {"assistant", "EARLY"}, {"system", "LATE"}},
                             {.tools = options.tools, .variables = options.variables});
    return prompt.rfind("LATE") != std::string::npos && prompt.rfind("LATE") > prompt.rfind("EARLY");
  } catch (const Error&) {
    return false;
  }
}

// A user speaks first, if only with nothing, and nobody speaks twice in a row.
Json alternating(const Json& messages) {
  const Json silence = {{"role", "user"}, {"content", ""}};
  Json turns = Json::array();
  bool begun = false;
  for (const Json& message : messages) {
    const Json& role = message.at("role");
    if (!is_system(message) && !std::exchange(begun, true) && role != "user") turns.push_back(silence);
    if ((role == "user" || role == "assistant") && !turns.empty() && turns.back()["role"] == role &&
        turns.back().value("tool_calls", Json()).empty()) {
      append_text(turns.back(), message);
      if (message.contains("tool_calls")) turns.back()["tool_calls"] = message["tool_calls"];
    } else {
      turns.push_back(message);
    }
  }
  if (!begun) turns.push_back(silence);
  return turns;
}

Json with_descriptions(Json tools) {
  for (Json& tool : tools) {
    if (tool.contains("function") && tool["function"].is_object()) tool["function"].emplace("description", "");
  }
  return tools;
}

}  // namespace

ChatPrompter::ChatPrompter(const Tokenizer& tokenizer, const ChatTemplate& chat_template, const ChatOptions& options,
                           bool allow_markers)
    : tokenizer_(tokenizer), template_(chat_template) {
  if (!allow_markers) guard_.emplace(tokenizer, chat_template.source(options));
}

std::string ChatPrompter::render(const Json& messages, ChatOptions options) const {
  Json chat = messages;
  for (Json& message : chat) {
    mend_arguments(message);
    replace_unreadable_parts(message);
  }
  normalize_messages(chat);  // so that an error gives a message's place as it was sent

  const auto first_turn = std::find_if_not(chat.begin(), chat.end(), is_system);
  if (std::any_of(first_turn, chat.end(), is_system) && !keeps_late_system(template_, options)) {
    chat = system_as_user(chat, first_turn - chat.begin());
  }
  HistoryMender mender(involves_tools(chat, options) ? template_.history_mends(options) : 0, template_.source(options));
  chat = mender.mend(std::move(chat), options.tools);
  options.guard = guard_ ? &*guard_ : nullptr;
  std::exception_ptr first_refusal;
  const auto attempt = [&]() -> std::optional<std::string> {
    try {
      return template_.render(chat, options);
    } catch (const Error&) {
      if (!first_refusal) first_refusal = std::current_exception();
      return std::nullopt;
    }
  };
  const auto attempt_with = [&](Json plainer) {
    return std::exchange(chat, plainer) == plainer ? std::nullopt : attempt();
  };
  std::optional<std::string> prompt = attempt();
  if (!prompt) prompt = attempt_with(alternating(chat));
  Json tools;
  if (!prompt && options.tools != nullptr && (tools = with_descriptions(*options.tools)) != *options.tools) {
    options.tools = &tools;
    prompt = attempt();
  }
  if (!prompt) prompt = attempt_with(alternating(system_as_user(chat, 0)));
  if (!prompt) std::rethrow_exception(first_refusal);
  return mender.with_tags(std::move(*prompt));
}

std::vector<Token> ChatPrompter::encode(std::string_view prompt, AddSpecial add) const {
  return guard_ ? tokenizer_.encode_guarded(prompt, add) : tokenizer_.encode(prompt, add);
}

std::string ChatPrompter::plain_text(std::string_view prompt) const {
  return guard_ ? remove_guards(prompt) : std::string(prompt);
}

}  // namespace bitsmith
