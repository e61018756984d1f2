#include <nlohmann/json.hpp>

#include "base/utf8.h"
#include "target.h"
#include "text/chat_template.h"

// A first line that starts with a bracket is the messages. The rest is the template.
void bitsmith::fuzz(std::string_view input) {
  const std::string_view line = input.starts_with('[') ? input.substr(0, input.find('\n')) : "";
  const Json messages = parse_json(line.empty() ? R"([{"role": "user", "content": " é b "}])" : line, "messages");
  const ChatTemplate chat_template(input.substr(line.size()), "input");
  BITSMITH_CHECK(is_valid_utf8(chat_template.render(messages, {.tools = &messages})));
}
