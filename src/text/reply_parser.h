#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "text/tool_syntax.h"

namespace bitsmith {

// What stands around reasoning.
struct ThinkTags {
  std::string_view open = "<think>", close = "</think>";
  std::string_view ending = "\n</think>\n\n";  // what to write in order to cut it short
};

// How a model writes its reply.
struct ReplyFormat {
  ToolSyntax tool_syntax = {};
  bool has_reasoning = false;        // it may open a think block
  bool starts_in_reasoning = false;  // the prompt has opened the block already
  ThinkTags think = {};
};

class Tokenizer;

// From ChatTemplate::source() and the rendered prompt. A model whose tokenizer has the tags of thinking may write
// them, whatever its template says.
ReplyFormat detect_reply_format(std::string_view template_source, std::string_view prompt,
                                const Tokenizer* tokenizer = nullptr);

struct ToolCall {
  std::string name;
  std::string arguments;  // a JSON object, as text
  bool operator==(const ToolCall&) const = default;
};

// Within one value the order is reasoning, content, calls. A call appears only when it is whole.
struct Reply {
  std::string reasoning, content;
  std::vector<ToolCall> tool_calls;

  bool empty() const { return reasoning.empty() && content.empty() && tool_calls.empty(); }
  void append(const Reply& more);
  bool operator==(const Reply&) const = default;
};

// Whether the model wrote its end token, or a limit or a stop string cut it short.
enum class Ending { kCut, kByModel };

class ReplySplitter;

// Splits generated text into reasoning, content and tool calls. The result does not depend on how the text is cut.
class ReplyParser {
 public:
  // `tools` is OpenAI's array, and is copied. If it is null or empty, calls are left in the content as text.
  explicit ReplyParser(const ReplyFormat& format, const Json* tools = nullptr);
  ~ReplyParser();

  // Takes valid UTF-8 from a Detokenizer, with SkipSpecial::kNo, and gives what has become certain.
  Reply add(std::string_view text);
  // The rest. A call that was cut or cannot be read comes back as text, never as a call. Damaged calls whose meaning
  // is clear are recovered only if the model ended the turn.
  Reply finish(Ending ending = Ending::kCut);

  // True inside a think block: for a limit on thinking tokens.
  bool in_reasoning() const;

 private:
  std::unique_ptr<ReplySplitter> state_;
};

}  // namespace bitsmith
