#include "text/call_recovery.h"

#include <algorithm>

namespace bitsmith {

CallRecovery::CallRecovery(const ToolCallReader& reader, const ToolSyntax& syntax) : reader_(reader), syntax_(syntax) {
  if (!syntax.exists()) return;
  // Models of any family slip into the first two forms.
  const std::string_view forms[] = {"<function=NAME>", syntax.whole_reply ? "" : kJsonCallStart, syntax.untagged[0],
                                    syntax.untagged[1]};
  for (const std::string& name : reader.names()) {
    for (const std::string_view form : forms) {
      if (form.empty()) continue;
      std::string& opening = openings_.emplace_back(form);
      if (const size_t place = form.find("NAME"); place != std::string_view::npos) opening.replace(place, 4, name);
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
  if (text.starts_with(kFunctionOpen)) return reader_.read_xml_list(text);
  if (text.starts_with('{')) return reader_.read_body(CallBody::kBareJson, text);
  if (text.starts_with(kDeepSeekCallOpen)) return reader_.read_body(CallBody::kDeepSeek, text);
  if (text.starts_with(kPlainInvoke.open)) return reader_.read_body(CallBody::kInvoke, text);
  if (text.starts_with(kGemmaCall)) return reader_.read_body(CallBody::kGemma, text);
  for (const CallBody body : {CallBody::kJsonList, CallBody::kPythonList}) {
    if (auto calls = reader_.read_body(body, text); !calls.empty()) return calls;
  }
  // Nothing tells the family of a call that starts with its name, so only the model's own is tried.
  return syntax_.name_first ? reader_.read_body(syntax_.body, text) : std::vector<ToolCall>();
}

// The text is cut at every tag. One that stood inside a value leaves pieces that are no calls.
std::optional<Reply> CallRecovery::recover(std::string_view text, bool is_whole_reply) const {
  const std::string_view close = syntax_.close.empty() ? kCallClose : syntax_.close;
  const std::string_view other_open = syntax_.other_open.empty() ? kCallListOpen : syntax_.other_open;
  Reply reply;
  std::string_view before;  // the tag before the piece
  while (!text.empty()) {
    size_t end = 0;
    std::string_view after;
    for (; end < text.size() && after.empty(); end += after.empty() ? 1 : 0) {
      for (const std::string_view tag : {syntax_.open, close, other_open}) {
        if (!tag.empty() && text.substr(end).starts_with(tag)) after = tag;
      }
    }
    if (const std::string_view piece = trimmed(text.substr(0, end)); !piece.empty()) {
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
