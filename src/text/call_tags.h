#pragma once

#include <string_view>

#include "text/reply_parser.h"

namespace bitsmith {

inline constexpr std::string_view kDeepSeekCallOpen = "<｜tool▁call▁begin｜>";
inline constexpr std::string_view kCallListOpen = "<|tool_call|>";
inline constexpr std::string_view kPythonTag = "<|python_tag|>";
inline constexpr std::string_view kFunctionOpen = "<function=", kFunctionClose = "</function>";
inline constexpr std::string_view kParameterOpen = "<parameter=", kParameterClose = "</parameter>";

// The tags around calls, and how what is between them starts.
struct CallTags {
  std::string_view open, close;
  std::string_view start;   // after any spaces
  bool name_first = false;  // and after a name
};

constexpr CallTags call_tags(ToolSyntax syntax) {
  constexpr std::string_view kOpen = "<tool_call>", kClose = "</tool_call>";
  switch (syntax) {
    case ToolSyntax::kXml: return {kOpen, kClose, kFunctionOpen};
    case ToolSyntax::kTaggedJson: return {kOpen, kClose, "{"};
    case ToolSyntax::kJsonList: return {kOpen, {}, "["};
    case ToolSyntax::kArgumentTags: return {kOpen, kClose, "<", true};
    case ToolSyntax::kGemma: return {"<|tool_call>", "<tool_call|>", "call:"};
    case ToolSyntax::kMistral: return {"[TOOL_CALLS]", {}, "[", true};
    case ToolSyntax::kDeepSeek: return {"<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", kDeepSeekCallOpen};
    case ToolSyntax::kPythonList: return {"<|tool_call_start|>", "<|tool_call_end|>", "["};
    case ToolSyntax::kPythonLines: return {"<function_calls>", "</function_calls>", "(", true};
    default: return {};
  }
}

}  // namespace bitsmith
