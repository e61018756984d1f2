#pragma once

#include <optional>
#include <string>
#include <vector>

#include "text/chat_template.h"
#include "text/tool_syntax.h"

namespace bitsmith {

// The ways to mend tools, calls and results that a template would drop or refuse. They are bits of a set.
enum HistoryMend : unsigned {
  kToolsInSystemMessage = 1,
  kSystemAsUser = 2,
  kCallsAsText = 4,
  kResultsAsUser = 8,
  kOneCallInATurn = 16,
  kTextBeforeCalls = 32,
  kTextJoinsResult = 64,
  kShortCallIds = 128,
};

// Renders small chats until the template shows all of each. ChatTemplate::history_mends() keeps the result.
unsigned find_history_mends(const ChatTemplate& chat_template, const ChatOptions& options);

// Applies a set of them to chats for one template.
class HistoryMender {
 public:
  HistoryMender(unsigned mends, std::string_view template_source);

  // The template's own, or the commonest if it has none and is told of its tools here.
  ToolSyntax taught_syntax() const;
  // The messages are well formed. The tags that this writes have stand-ins, which a MarkerGuard leaves alone.
  Json mend(Json messages, const Json* tools);
  // Puts the tags into the prompt of a mended chat.
  std::string with_tags(std::string prompt) const;

 private:
  const ToolSyntax& own_syntax() const;
  std::string calls_text(const Json& calls);
  void list_tools(Json& messages, const Json& tools);

  unsigned mends_;
  std::string_view source_;
  mutable std::optional<ToolSyntax> own_syntax_;  // most chats never need it
  std::string stand_in_;                          // random, so that no client can type a tag
  std::vector<std::string_view> tags_;
};

// What these and other mends have in common.
bool is_system(const Json& message);
void append_text(Json& message, const Json& more);
// System messages from `first` on become user text, joined to any user message beside them.
Json system_as_user(const Json& messages, size_t first);

}  // namespace bitsmith
