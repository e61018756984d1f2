#include "text/reply_parser.h"

#include <utility>

#include "text/tool_calls.h"

namespace bitsmith {

namespace {

constexpr std::string_view kThinkOpen = "<think>", kThinkClose = "</think>";
constexpr std::string_view kCallOpen = "<tool_call>", kCallClose = "</tool_call>";
constexpr std::string_view kCallListOpen = "<|tool_call|>";
constexpr std::string_view kPythonTag = "<|python_tag|>";

bool is_reply_space(char byte) { return kReplySpaces.find(byte) != std::string_view::npos; }

}  // namespace

ReplyFormat detect_reply_format(std::string_view template_source, std::string_view prompt) {
  const auto mentions = [&](std::string_view text) { return template_source.find(text) != std::string_view::npos; };
  ReplyFormat format;
  if (mentions(kCallOpen)) {
    format.tool_syntax = mentions("<function=") ? ToolSyntax::kXml : ToolSyntax::kTaggedJson;
  } else if (mentions(kCallListOpen)) {
    format.tool_syntax = ToolSyntax::kJsonList;
  } else if (mentions("<|start_header_id|>") && mentions("tool_calls")) {
    format.tool_syntax = ToolSyntax::kBareJson;
  }
  prompt = trim_reply_spaces(prompt);
  format.has_reasoning = (mentions(kThinkOpen) || mentions(kThinkClose)) && !prompt.ends_with(kThinkClose);
  format.starts_in_reasoning = format.has_reasoning && prompt.ends_with(kThinkOpen);
  return format;
}

void Reply::append(const Reply& more) {
  reasoning += more.reasoning;
  content += more.content;
  tool_calls.insert(tool_calls.end(), more.tool_calls.begin(), more.tool_calls.end());
}

// Takes one byte at a time, so that how the text was cut cannot matter. What is not yet certain waits in this order:
// held_, then spaces_, then pending_.
class ReplyParser::State {
 public:
  State(const ReplyFormat& format, const Json* tools)
      : reader_(tools),
        syntax_(reader_.has_tools() ? format.tool_syntax : ToolSyntax::kNone),
        may_open_reasoning_(format.has_reasoning),
        in_reasoning_(format.starts_in_reasoning),
        after_tag_(format.starts_in_reasoning) {}

  void add(char byte) {
    switch (reading_) {
      case Reading::kText: return add_to_text(byte);
      case Reading::kCallStart: return add_to_call_start(byte);
      case Reading::kCall: return add_to_call(byte);
      case Reading::kCallList: return add_to_call_list(byte);
      case Reading::kBareCall: return add_to_bare_call(byte);
    }
  }

  void finish() {
    if (reading_ == Reading::kBareCall) finish_bare_call();
    // The turn ended with the think block open, so the calls at its end were meant.
    if (!held_calls_.empty()) {
      ready_.tool_calls = std::exchange(held_calls_, {});
      held_.clear();
    }
    if (!pending_.empty()) release_pending();
    if (!in_reasoning_ && !after_tag_) ready_.content += spaces_;
    spaces_.clear();
  }

  Reply take() { return std::exchange(ready_, {}); }
  bool in_reasoning() const { return in_reasoning_; }

 private:
  enum class Reading { kText, kCallStart, kCall, kCallList, kBareCall };

  bool has_tagged_calls() const { return syntax_ != ToolSyntax::kNone && syntax_ != ToolSyntax::kBareJson; }
  bool may_be_bare_call() const { return syntax_ == ToolSyntax::kBareJson && at_start_ && !in_reasoning_; }

  // All that waited is ordinary text after all.
  void release_pending() {
    std::string& section = in_reasoning_ ? ready_.reasoning : ready_.content;
    section.append(held_).append(spaces_).append(pending_);
    held_.clear();
    held_calls_.clear();
    spaces_.clear();
    pending_.clear();
    reading_ = Reading::kText;
    at_start_ = after_tag_ = may_open_reasoning_ = false;
  }

  bool pending_may_be_tag() const {
    return (in_reasoning_ && kThinkClose.starts_with(pending_)) ||
           (may_open_reasoning_ && kThinkOpen.starts_with(pending_)) ||
           (has_tagged_calls() && kCallOpen.starts_with(pending_)) ||
           (syntax_ == ToolSyntax::kJsonList && kCallListOpen.starts_with(pending_)) ||
           (may_be_bare_call() && (kPythonTag.starts_with(pending_) || pending_ == "{"));
  }

  void add_space(char byte) {
    if (at_start_ && after_tag_ && spaces_.empty() && byte == '\n') return;  // it frames the think block
    spaces_ += byte;
    const bool may_precede_tag = in_reasoning_ || has_tagged_calls() || may_open_reasoning_ || may_be_bare_call();
    if (!may_precede_tag) release_pending();
  }

  void add_to_text(char byte) {
    if (pending_.empty() && is_reply_space(byte)) return add_space(byte);
    pending_ += byte;
    if (!pending_may_be_tag()) {
      reject_last_byte();
    } else if (pending_ == kThinkOpen || pending_ == kThinkClose) {
      switch_section(pending_ == kThinkOpen);
    } else if (pending_ == kCallOpen || pending_ == kCallListOpen) {  // Granite 3.1 writes either
      reading_ = Reading::kCallStart;
      call_start_.clear();
    } else if (pending_ == kPythonTag || pending_ == "{") {
      reading_ = Reading::kBareCall;
    }
  }

  // The last byte ended the hope of a tag, and may itself begin another.
  void reject_last_byte() {
    if (pending_.size() == 1) return release_pending();
    const char byte = pending_.back();
    pending_.pop_back();
    release_pending();
    add_to_text(byte);
  }

  void switch_section(bool to_reasoning) {
    spaces_.clear();
    pending_.clear();
    release_pending();
    in_reasoning_ = to_reasoning;
    at_start_ = after_tag_ = true;
  }

  // A model that only mentions the tag must not hold up the stream.
  void add_to_call_start(char byte) {
    const std::string_view wanted = syntax_ == ToolSyntax::kXml        ? "<function="
                                    : syntax_ == ToolSyntax::kJsonList ? "["
                                                                       : "{";
    pending_ += byte;
    if (call_start_.empty() && is_reply_space(byte)) return;
    call_start_ += byte;
    if (call_start_ == wanted) {
      reading_ = syntax_ == ToolSyntax::kJsonList ? Reading::kCallList : Reading::kCall;
      position_ = {};
    } else if (!wanted.starts_with(call_start_)) {
      pending_.resize(pending_.size() - call_start_.size());
      release_pending();
      for (const char again : std::exchange(call_start_, {})) add(again);
    }
  }

  void add_to_call(char byte) {
    pending_ += byte;
    position_.advance(byte);
    if (in_reasoning_ && pending_.ends_with(kThinkClose)) {
      pending_.resize(pending_.size() - kThinkClose.size());
      release_pending();
      return switch_section(false);
    }
    if (!pending_.ends_with(kCallClose)) return;
    // The closing tag may also stand inside a value.
    std::string_view body(pending_.data() + kCallOpen.size(), pending_.size() - kCallOpen.size() - kCallClose.size());
    body = body.substr(0, body.find_last_not_of(kReplySpaces) + 1);
    if (syntax_ == ToolSyntax::kTaggedJson) {
      if (!position_.in_string()) end_call(ToolCallReader::read_json(body));
    } else if (body.ends_with("</function>") || body.ends_with("</parameter>")) {
      end_call(reader_.read_xml(body));
    }
  }

  // No tag closes the list: it ends at the first bracket outside its calls.
  void add_to_call_list(char byte) {
    pending_ += byte;
    position_.advance(byte);
    if (byte != ']' || position_.in_string() || position_.depth() > 0) return;
    end_calls(ToolCallReader::read_json_list(std::string_view(pending_).substr(pending_.find('['))));
  }

  void end_call(const std::optional<ToolCall>& call) { end_calls(call ? std::vector{*call} : std::vector<ToolCall>()); }

  void end_calls(std::vector<ToolCall> calls) {
    if (calls.empty()) return release_pending();
    for (ToolCall& call : calls) (in_reasoning_ ? held_calls_ : ready_.tool_calls).push_back(std::move(call));
    if (in_reasoning_) held_.append(spaces_).append(pending_);
    spaces_.clear();
    pending_.clear();
    reading_ = Reading::kText;
    at_start_ = may_open_reasoning_ = false;
    after_tag_ = true;
  }

  // Only the end of the reply shows whether it is a call, but a JSON answer is known by its first key.
  void add_to_bare_call(char byte) {
    pending_ += byte;
    if (byte != ':' || std::exchange(saw_first_key_, true) || pending_[0] != '{') return;
    const std::string_view key = trim_reply_spaces(std::string_view(pending_).substr(1, pending_.size() - 2));
    if (key != R"("name")" && key != R"("type")" && key != R"("parameters")") release_pending();
  }

  void finish_bare_call() {
    ready_.tool_calls =
        reader_.read_bare_json(std::string_view(pending_).substr(pending_[0] == '{' ? 0 : kPythonTag.size()));
    if (ready_.tool_calls.empty()) return;
    spaces_.clear();
    pending_.clear();
    reading_ = Reading::kText;
  }

  ToolCallReader reader_;
  ToolSyntax syntax_;
  Reading reading_ = Reading::kText;
  bool may_open_reasoning_, in_reasoning_;
  bool after_tag_;        // no text has come since the last tag
  bool at_start_ = true;  // no text has come in this section
  bool saw_first_key_ = false;
  std::string held_;  // whole calls inside the think block, which are only thoughts if more follows
  std::vector<ToolCall> held_calls_;
  std::string spaces_, pending_, call_start_;
  JsonPosition position_;
  Reply ready_;
};

ReplyParser::ReplyParser(const ReplyFormat& format, const Json* tools)
    : state_(std::make_unique<State>(format, tools)) {}
ReplyParser::ReplyParser(ReplyParser&&) noexcept = default;
ReplyParser& ReplyParser::operator=(ReplyParser&&) noexcept = default;
ReplyParser::~ReplyParser() = default;

Reply ReplyParser::add(std::string_view text) {
  for (const char byte : text) state_->add(byte);
  return state_->take();
}

Reply ReplyParser::finish() {
  state_->finish();
  return state_->take();
}

bool ReplyParser::in_reasoning() const { return state_->in_reasoning(); }

}  // namespace bitsmith
