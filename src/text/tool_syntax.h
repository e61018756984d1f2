#pragma once

#include <span>
#include <string_view>

// How each family of models writes tool calls. The reply parser and the grammar both read this one table.
namespace bitsmith {

// The language between a syntax's tags. Each has a parser in tool_calls.cpp and a grammar in grammar/reply_tag.cpp.
enum class CallBody {
  kNone,
  kXml,           // <function=NAME><parameter=KEY>VALUE</parameter></function>
  kJson,          // {"name": ..., "arguments": ...}
  kBareJson,      // {"name": ..., "parameters": ...}
  kJsonList,      // [{"name": ..., "arguments": ...}, ...]
  kArgumentTags,  // NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>
  kGemma,         // call:NAME{KEY:<|"|>text<|"|>}
  kMistral,       // NAME[ARGS]{...}, or a JSON list
  kDeepSeek,      // a name and JSON, between tags for each call
  kPythonList,    // [NAME(KEY=1), ...]
  kPythonLines,   // NAME(KEY=1), one to a line
  kInvoke,        // <invoke name="NAME"><parameter name="KEY">VALUE</parameter></invoke>, once or more
  kHarmony,       // a message to a recipient
  kAtem,          // a message to a tool, which holds kInvoke in tags of its own
};

// The tags inside those bodies.
inline constexpr std::string_view kFunctionOpen = "<function=", kFunctionClose = "</function>";
inline constexpr std::string_view kParameterOpen = "<parameter=", kParameterClose = "</parameter>";
inline constexpr std::string_view kKeyOpen = "<arg_key>", kKeyClose = "</arg_key>";
inline constexpr std::string_view kValueOpen = "<arg_value>", kValueClose = "</arg_value>";
inline constexpr std::string_view kGemmaCall = "call:", kGemmaQuote = R"(<|"|>)", kMistralArguments = "[ARGS]";
inline constexpr std::string_view kDeepSeekCallOpen = "<｜tool▁call▁begin｜>",
                                  kDeepSeekCallClose = "<｜tool▁call▁end｜>";
inline constexpr std::string_view kDeepSeekSeparator = "<｜tool▁sep｜>";
inline constexpr std::string_view kHarmonyTurn = "<|start|>assistant", kHarmonyChannel = "<|channel|>";
inline constexpr std::string_view kHarmonyEnds[] = {"<|end|>", "<|call|>", "<|return|>", "<|start|>", kHarmonyChannel};
inline constexpr std::string_view kAtemEnds[] = {"<|eom|>", "<|eot|>", "<|start|>"};
inline constexpr std::string_view kAtemOpen = "<atem:function_calls>", kAtemClose = "</atem:function_calls>";

struct InvokeTags {
  std::string_view open, close, parameter_open, parameter_close;
};
inline constexpr std::string_view kInvokeNameEnd = R"(">)";
inline constexpr InvokeTags kPlainInvoke{R"(<invoke name=")", "</invoke>", R"(<parameter name=")", kParameterClose};
inline constexpr InvokeTags kAtemInvoke{R"(<atem:invoke name=")", "</atem:invoke>", R"(<atem:parameter name=")",
                                        "</atem:parameter>"};

// A reply of messages, HEADER<|message|>BODY and an end, each after kHarmonyTurn.
struct Channels {
  std::string_view thought, answer;  // their headers, with the mark that ends them
  std::string_view cut_thought;      // what ends a thought and opens the answer
  // What ends a message; the first is the usual one. The model sometimes starts one without ending the last.
  std::span<const std::string_view> ends;
};
inline constexpr Channels kHarmonyChannels{"<|channel|>analysis<|message|>", "<|channel|>final<|message|>",
                                           "<|end|><|start|>assistant<|channel|>final<|message|>", kHarmonyEnds};
inline constexpr Channels kAtemChannels{" to=self<|message|>", " to=user<|message|>",
                                        "<|eom|><|start|>assistant to=user<|message|>", kAtemEnds};

// Outer tags that several families share, and that other models write by mistake.
inline constexpr std::string_view kCallOpen = "<tool_call>", kCallClose = "</tool_call>";
inline constexpr std::string_view kCallListOpen = "<|tool_call|>";
inline constexpr std::string_view kJsonCallStart = R"({"name": "NAME")", kJsonListStart = R"([{"name": "NAME")";

struct ToolSyntax {
  std::string_view name;
  CallBody body = CallBody::kNone;
  std::string_view open, other_open, close;  // either opening tag will do
  // A chat template has this syntax if it mentions `open` or else `instead`, and also `besides`, but not `never`.
  struct {
    std::string_view instead, besides, never;
  } marks;
  std::string_view start;                 // how the body starts, after any spaces
  bool name_first = false;                // the tool's name stands before `start`
  bool repeats = false;                   // each call has tags of its own; otherwise the body lists them all
  std::string_view untagged[2];           // how a call that lacks its opening tag starts; NAME stands for a tool's name
  std::string_view stray_tag;             // a grammar keeps this out of the text around calls
  std::string_view key_open, value_open;  // each argument stands between tags, with strings unquoted
  std::string_view quote;                 // the special token around strings, in place of JSON's quotes
  bool keyword_arguments = false;         // KEY=VALUE, as in Python
  bool nests = false;                     // a value may quote a whole call, with its tags
  bool whole_reply = false;               // a reply is either calls or text
  const InvokeTags* invoke = nullptr;     // of a kInvoke or kAtem body
  const Channels* channels = nullptr;     // if a reply is messages
  bool short_ids = false;                 // the template refuses any id of a call but nine letters and digits

  // False for the empty record, which stands for a model without tool calls.
  bool exists() const { return !name.empty(); }
};

// The first that a template matches is its syntax.
// clang-format off
inline constexpr ToolSyntax kToolSyntaxes[] = {
    {.name = "gpt-oss", .body = CallBody::kHarmony, .open = "<|channel|>commentary to=functions.",
     .marks = {.instead = "<|channel|>", .besides = "<|message|>"}, .channels = &kHarmonyChannels},
    {.name = "Muse Glimmer", .body = CallBody::kAtem, .open = " to=", .marks = {.besides = kAtemOpen},
     .repeats = true, .key_open = kAtemInvoke.parameter_open, .invoke = &kAtemInvoke, .channels = &kAtemChannels},
    {.name = "MiniMax", .body = CallBody::kInvoke, .open = "<minimax:tool_call>", .close = "</minimax:tool_call>",
     .start = kPlainInvoke.open, .untagged = {R"(<invoke name="NAME">)"}, .key_open = kPlainInvoke.parameter_open,
     .invoke = &kPlainInvoke},
    {.name = "GLM", .body = CallBody::kArgumentTags, .open = kCallOpen, .close = kCallClose,
     .marks = {.besides = kKeyOpen}, .start = "<", .name_first = true, .repeats = true,
     .untagged = {"NAME<arg_key>", "NAME\n<arg_key>"}, .key_open = kKeyOpen, .value_open = kValueOpen},
    {.name = "Qwen3.5", .body = CallBody::kXml, .open = kCallOpen, .close = kCallClose,
     .marks = {.besides = kFunctionOpen}, .start = kFunctionOpen, .repeats = true, .stray_tag = kFunctionOpen,
     .key_open = kParameterOpen, .nests = true},
    {.name = "Qwen3", .body = CallBody::kJson, .open = kCallOpen, .close = kCallClose,
     .start = "{", .repeats = true, .stray_tag = kFunctionOpen},
    {.name = "Granite 3", .body = CallBody::kJsonList, .open = kCallOpen, .other_open = kCallListOpen,
     .marks = {.instead = kCallListOpen}, .start = "[", .untagged = {kJsonListStart}},
    {.name = "Gemma 4", .body = CallBody::kGemma, .open = "<|tool_call>", .close = "<tool_call|>",
     .start = kGemmaCall, .repeats = true, .untagged = {"call:NAME{", "call:NAME("}, .quote = kGemmaQuote},
    {.name = "Mistral", .body = CallBody::kMistral, .open = "[TOOL_CALLS]",
     .start = "[", .name_first = true, .repeats = true, .untagged = {kJsonListStart, "NAME[ARGS]"}, .short_ids = true},
    {.name = "DeepSeek", .body = CallBody::kDeepSeek, .open = "<｜tool▁calls▁begin｜>", .close = "<｜tool▁calls▁end｜>",
     .start = kDeepSeekCallOpen, .untagged = {kDeepSeekCallOpen}},
    // Its first templates only list the tools.
    {.name = "LFM2", .body = CallBody::kPythonList, .open = "<|tool_call_start|>", .close = "<|tool_call_end|>",
     .marks = {.instead = "List of tools: "}, .start = "[", .untagged = {"[NAME("}, .keyword_arguments = true},
    {.name = "OLMo 3", .body = CallBody::kPythonLines, .open = "<function_calls>", .close = "</function_calls>",
     .marks = {.never = "<invoke"}, .start = "(", .name_first = true, .keyword_arguments = true},
    {.name = "Llama 3", .body = CallBody::kBareJson, .other_open = "<|python_tag|>",
     .marks = {.instead = "<|start_header_id|>", .besides = "tool_calls"}, .whole_reply = true},
};
// clang-format on

}  // namespace bitsmith
