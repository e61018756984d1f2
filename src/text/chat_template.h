#pragma once

#include <ctime>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace bitsmith {

class MarkerGuard;

inline constexpr int kMaxTemplateVariables = 256;

struct ChatMessage {
  std::string role, content;
};
// With this, a vector of messages converts to the JSON that a template takes.
void to_json(Json& json, const ChatMessage& message);

// The pointers are borrowed for the call, and may be null.
struct ChatOptions {
  const Json* tools = nullptr;      // OpenAI's array of tools
  const Json* variables = nullptr;  // an object of further template variables, such as enable_thinking
  bool add_generation_prompt = true;
  bool continue_final_message = false;  // the prompt ends inside the last message; overrides the flag above
  std::optional<std::time_t> now;       // what strftime_now gives, in UTC, in place of the local time
  const MarkerGuard* guard = nullptr;   // applied to the messages, tools and variables; see ChatPrompter
};

// Brings messages as clients send them into the form that templates expect: null content becomes empty, text parts are
// joined, tool arguments given as a string become an object, "developer" becomes "system", and leading system messages
// become one. A malformed message is an error that names it.
Json normalize_messages(const Json& messages);
// The content of one well-formed message, with its parts joined.
std::string message_text(const Json& message);
// The line that stands for an image or another block of a message that is not text.
std::string unreadable_block(std::string_view type);

// A model's Jinja chat template, rendered as transformers does. Copies share it, and any thread may render.
class ChatTemplate {
 public:
  // From chat_template.jinja, tokenizer_config.json or chat_template.json. Nothing if the folder has no template.
  static std::optional<ChatTemplate> load(const std::filesystem::path& folder);
  // Another template for the model in `folder`: its text, or else the path of its file. `flag` names it in an error.
  static ChatTemplate load_instead(const std::filesystem::path& folder, const std::string& text_or_path,
                                   std::string_view flag);
  // `named_tokens` is an object such as {"bos_token": "<s>"}. `name` says in an error where the source came from.
  ChatTemplate(std::string_view source, std::string_view name, const Json* named_tokens = nullptr);

  // Normalizes the messages first. A chat that the template refuses is an ErrorKind::kInput with its reason.
  // Encode the result with AddSpecial::kNo.
  std::string render(const Json& messages, const ChatOptions& options = {}) const;

  // Of the template that render() takes for these options: a model may have a second one for tools.
  const std::string& source(const ChatOptions& options = {}) const;
  // The set of HistoryMend that it needs, found on first use.
  unsigned history_mends(const ChatOptions& options) const;

 private:
  struct State;
  ChatTemplate() = default;

  std::shared_ptr<const State> state_;
};

}  // namespace bitsmith
