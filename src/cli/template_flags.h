#pragma once

#include "cli/command.h"
#include "text/chat_template.h"

// The flags of the commands that turn a chat into a prompt.
namespace bitsmith {

inline Argument chat_template_argument(std::optional<std::string>& text_or_path) {
  return {.names = "--chat-template",
          .target = &text_or_path,
          .help = "A Jinja template in place of the model's own: a file, or the text itself",
          .value_name = "TEMPLATE"};
}

inline Argument allow_markers_argument(bool& allow) {
  return {"--allow-markers", &allow, "Let markers typed in a message, such as <|im_end|>, act as control tokens"};
}

// As in mlx-lm, an empty --chat-template is none.
inline std::optional<ChatTemplate> load_chat_template(const std::filesystem::path& folder,
                                                      const std::optional<std::string>& text_or_path) {
  if (text_or_path.value_or("").empty()) return ChatTemplate::load(folder);
  return ChatTemplate::load_instead(folder, *text_or_path, "--chat-template");
}

}  // namespace bitsmith
