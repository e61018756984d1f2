#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace bitsmith {

enum class ToolSyntax {
  kNone,
  kXml,         // Qwen3.5, Qwen3.6: <tool_call><function=NAME><parameter=KEY>...
  kTaggedJson,  // Qwen2.5, Qwen3: <tool_call>{"name": ..., "arguments": ...}</tool_call>
  kBareJson,    // Llama 3: the whole reply is {"name": ..., "parameters": ...}
  kJsonList,    // Granite 3: <|tool_call|>[{"name": ..., "arguments": ...}, ...]
};

// How a model writes its reply.
struct ReplyFormat {
  ToolSyntax tool_syntax = ToolSyntax::kNone;
  bool has_reasoning = false;        // it may open with <think>
  bool starts_in_reasoning = false;  // the prompt has opened the block already
};

// From ChatTemplate::source() and the rendered prompt.
ReplyFormat detect_reply_format(std::string_view template_source, std::string_view prompt);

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

// Splits generated text into reasoning, content and tool calls. The result does not depend on how the text is cut.
class ReplyParser {
 public:
  // `tools` is OpenAI's array, and is copied. If it is null or empty, calls are left in the content as text.
  explicit ReplyParser(const ReplyFormat& format, const Json* tools = nullptr);
  ReplyParser(ReplyParser&&) noexcept;
  ReplyParser& operator=(ReplyParser&&) noexcept;
  ~ReplyParser();

  // Takes valid UTF-8 from a Detokenizer, with SkipSpecial::kNo, and gives what has become certain.
  Reply add(std::string_view text);
  // The rest. A call that was cut or cannot be read comes back as text, never as a call.
  Reply finish();

  // True between <think> and </think>: for a limit on thinking tokens.
  bool in_reasoning() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace bitsmith
