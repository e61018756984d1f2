#include "text/call_recovery.h"

#include <fmt/format.h>

#include <algorithm>

#include "text/call_literals.h"
#include "text/call_tags.h"

namespace bitsmith {

CallRecovery::CallRecovery(const ToolCallReader& reader, ToolSyntax syntax) : reader_(reader), syntax_(syntax) {
  if (syntax == ToolSyntax::kNone) return;
  if (syntax == ToolSyntax::kDeepSeek) openings_.emplace_back(kDeepSeekCallOpen);
  for (const std::string& name : reader.names()) {
    const auto add = [&](std::string_view before, std::string_view after) {
      openings_.push_back(fmt::format("{}{}{}", before, name, after));
    };
    add(kFunctionOpen, ">");
    if (syntax != ToolSyntax::kBareJson) add(R"({"name": ")", "\"");
    if (syntax == ToolSyntax::kJsonList || syntax == ToolSyntax::kMistral) add(R"([{"name": ")", "\"");
    if (syntax == ToolSyntax::kMistral) add("", "[ARGS]");
    if (syntax == ToolSyntax::kGemma) add("call:", "{");
    if (syntax == ToolSyntax::kPythonList) add("[", "(");
    if (syntax == ToolSyntax::kArgumentTags) {
      add("", "<arg_key>");
      add("", "\n<arg_key>");
    }
  }
  std::ranges::sort(openings_);
}

bool CallRecovery::is_opening(std::string_view text) const {
  return std::binary_search(openings_.begin(), openings_.end(), text);
}

bool CallRecovery::may_be_opening(std::string_view text) const {
  const auto next = std::lower_bound(openings_.begin(), openings_.end(), text);
  return next != openings_.end() && next->starts_with(text);
}

std::vector<ToolCall> CallRecovery::read_any_form(std::string_view text) const {
  constexpr std::string_view kArguments = "[ARGS]";
  if (text.starts_with(kFunctionOpen)) return reader_.read_xml_list(text);
  if (text.starts_with('{')) return reader_.read_bare_json(text);
  if (text.starts_with(kDeepSeekCallOpen)) return ToolCallReader::read_deepseek(text);
  if (text.starts_with("call:")) return read_gemma_call(text);
  if (auto calls = ToolCallReader::read_json_list(text); !calls.empty()) return calls;
  if (auto calls = read_python_calls(text); !calls.empty()) return calls;
  const size_t mark = text.find(kArguments);
  const std::optional<ToolCall> call =
      syntax_ == ToolSyntax::kMistral && mark != std::string_view::npos
          ? ToolCallReader::read_arguments(text.substr(0, mark), text.substr(mark + kArguments.size()))
      : syntax_ == ToolSyntax::kArgumentTags ? reader_.read_argument_tags(text)
                                             : std::nullopt;
  return call ? std::vector{*call} : std::vector<ToolCall>();
}

// The text is cut at every tag. One that stood inside a value leaves pieces that are no calls.
std::optional<Reply> CallRecovery::recover(std::string_view text, bool is_whole_reply) const {
  const CallTags tags = call_tags(syntax_);
  const std::string_view close = tags.close.empty() ? "</tool_call>" : tags.close;
  const std::string_view other_open = syntax_ == ToolSyntax::kBareJson ? kPythonTag : kCallListOpen;
  Reply reply;
  std::string_view before;  // the tag before the piece
  while (!text.empty()) {
    size_t end = 0;
    std::string_view after;
    for (; end < text.size() && after.empty(); end += after.empty() ? 1 : 0) {
      for (const std::string_view tag : {tags.open, close, other_open}) {
        if (!tag.empty() && text.substr(end).starts_with(tag)) after = tag;
      }
    }
    if (const std::string_view piece = trim_reply_spaces(text.substr(0, end)); !piece.empty()) {
      // After a sentence, JSON or Python with no tag at all may as well be an example.
      const bool marked = is_whole_reply || !before.empty() || !after.empty() || piece.starts_with('<');
      const std::vector<ToolCall> calls = marked ? read_any_form(piece) : std::vector<ToolCall>();
      if (calls.empty()) {
        const bool last_words = before == close && after.empty() && piece.find_first_of("<`") == std::string_view::npos;
        if (!last_words) return std::nullopt;
        reply.content = text;
      }
      reply.tool_calls.insert(reply.tool_calls.end(), calls.begin(), calls.end());
    }
    text.remove_prefix(end + after.size());
    before = after;
  }
  // No grammar has held such a call to its schema, as a strict tool is promised.
  const auto is_allowed = [&](const ToolCall& call) {
    return reader_.offers(call.name) && !reader_.is_strict(call.name);
  };
  if (reply.tool_calls.empty() || !std::ranges::all_of(reply.tool_calls, is_allowed)) return std::nullopt;
  return reply;
}

}  // namespace bitsmith
