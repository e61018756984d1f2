#include <nlohmann/json.hpp>

#include "base/utf8.h"
#include "target.h"
#include "text/reply_parser.h"

// The first line is the tools, and the rest is a reply. Nothing that a model writes may be refused.
void bitsmith::fuzz(std::string_view input) {
  const std::string_view line = input.substr(0, input.find('\n'));
  const Json tools = parse_json(line, "tools");
  const std::string text = repair_utf8(input.substr(line.size()));
  std::vector<ToolSyntax> syntaxes(std::begin(kToolSyntaxes), std::end(kToolSyntaxes));
  syntaxes.emplace_back();  // a model without tool calls
  for (const ToolSyntax& syntax : syntaxes) {
    const ReplyFormat format = {syntax, true, text.size() % 2 == 0};
    ReplyParser parser(format, &tools);
    Reply reply;
    for (size_t start = 0, end = 0; end < text.size(); start = end) {
      next_character(text, end);
      const Reply part = parser.add(std::string_view(text).substr(start, end - start));
      BITSMITH_CHECK(is_valid_utf8(part.reasoning) && is_valid_utf8(part.content));
      reply.append(part);
    }
    reply.append(parser.finish(text.size() % 3 == 0 ? Ending::kCut : Ending::kByModel));
    BITSMITH_CHECK(reply.reasoning.size() + reply.content.size() <= text.size());
    for (const ToolCall& call : reply.tool_calls) BITSMITH_CHECK(Json::parse(call.arguments).is_object());
  }
}
