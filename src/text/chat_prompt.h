#pragma once

#include <string>
#include <vector>

#include "text/chat_template.h"
#include "text/marker_guard.h"

namespace bitsmith {

// Turns chats as clients really send them into prompts. It borrows the tokenizer and the template.
class ChatPrompter {
 public:
  // Unless `allow_markers`, a marker such as <|im_end|> in a message, a tool or a variable is ordinary text.
  ChatPrompter(const Tokenizer& tokenizer, const ChatTemplate& chat_template, const ChatOptions& options,
               bool allow_markers);

  // Where the template has no place for the chat as it is, the chat is mended: cut tool arguments keep their whole
  // members, a late system message becomes user text in the same place, and turns are made to alternate. A part that is
  // not text becomes a line that says so, and text/tool_history.h has the mends for tools.
  std::string render(const Json& messages, ChatOptions options) const;
  // These two take what render() gives, or a part of it.
  std::vector<Token> encode(std::string_view prompt, AddSpecial add = AddSpecial::kNo) const;
  std::string plain_text(std::string_view prompt) const;

 private:
  const Tokenizer& tokenizer_;
  const ChatTemplate& template_;
  std::optional<MarkerGuard> guard_;
};

}  // namespace bitsmith
