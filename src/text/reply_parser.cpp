#include "text/reply_parser.h"

#include <algorithm>
#include <cctype>
#include <utility>

#include "base/utf8.h"
#include "text/call_recovery.h"
#include "text/reply_splitter.h"
#include "text/tokenizer.h"
#include "text/tool_calls.h"

namespace bitsmith {

namespace {

// A closing tag may stand inside a value, but a call that this many have failed to end is given up.
constexpr int kMostClosingTags = 16;
constexpr size_t kLongestToolName = 256;

bool is_reply_space(char byte) { return kSpaces.find(byte) != std::string_view::npos; }
bool is_name_byte(char byte) {
  return std::isalnum(static_cast<unsigned char>(byte)) != 0 ||
         std::string_view("_-.:/").find(byte) != std::string_view::npos;
}

}  // namespace

ReplyFormat detect_reply_format(std::string_view template_source, std::string_view prompt, const Tokenizer* tokenizer) {
  const auto mentions = [&](std::string_view text) { return !text.empty() && contains(template_source, text); };
  const ToolSyntax* syntax = std::ranges::find_if(kToolSyntaxes, [&](const ToolSyntax& known) {
    const auto& [instead, besides, never] = known.marks;
    return (mentions(known.open) || mentions(instead)) && (besides.empty() || mentions(besides)) && !mentions(never);
  });
  ReplyFormat format{syntax == std::end(kToolSyntaxes) ? ToolSyntax() : *syntax};
  prompt = trimmed(prompt);
  if (const Channels* channels = format.tool_syntax.channels) {
    format.think = {channels->thought, channels->ends.front(), channels->cut_thought};
    format.has_reasoning = prompt.ends_with(kHarmonyTurn);
    return format;
  }
  static constexpr ThinkTags kKnownTags[] = {
      {"[THINK]", "[/THINK]", "[/THINK]"}, {"<|channel>thought", "<channel|>", "\n<channel|>"}, {}};
  const ThinkTags* think = std::ranges::find_if(
      kKnownTags, [&](const ThinkTags& tags) { return mentions(tags.open) || mentions(tags.close); });
  if (think == std::end(kKnownTags) && tokenizer != nullptr) {
    think = std::ranges::find_if(kKnownTags,
                                 [&](const ThinkTags& tags) { return tokenizer->find_token(tags.close).has_value(); });
  }
  if (think == std::end(kKnownTags)) return format;
  format.think = *think;
  format.has_reasoning = !prompt.ends_with(think->close);
  format.starts_in_reasoning = prompt.ends_with(think->open);
  return format;
}

void Reply::append(const Reply& more) {
  reasoning += more.reasoning;
  content += more.content;
  tool_calls.insert(tool_calls.end(), more.tool_calls.begin(), more.tool_calls.end());
}

namespace {

// For replies that are text, with tags around reasoning and calls. What is not yet certain waits in this order: held_,
// then spaces_, then pending_.
class TagSplitter final : public ReplySplitter {
 public:
  TagSplitter(const ReplyFormat& format, const Json* tools)
      : reader_(tools),
        syntax_(reader_.has_tools() ? format.tool_syntax : ToolSyntax()),
        recovery_(reader_, syntax_),
        think_(format.think),
        may_open_reasoning_(format.has_reasoning),
        in_reasoning_(format.starts_in_reasoning),
        after_tag_(format.starts_in_reasoning) {}

  void add(char byte) override {
    switch (reading_) {
      case Reading::kText: return add_to_text(byte);
      case Reading::kCallStart: return add_to_call_start(byte);
      case Reading::kCall: return add_to_call(byte);
      case Reading::kCallList:
      case Reading::kNamedCall: return add_to_unclosed_call(byte);
      case Reading::kBareCall: return add_to_bare_call(byte);
      case Reading::kDamagedCall: return pending_.push_back(byte);
    }
  }

  void finish(Ending ending) override {
    if (reading_ == Reading::kBareCall) finish_bare_call();
    if (reading_ != Reading::kText) finish_open_call(ending);
    // The turn ended with the think block open, so the calls at its end were meant.
    if (!held_calls_.empty()) {
      ready_.tool_calls = std::exchange(held_calls_, {});
      held_.clear();
    }
    if (!pending_.empty()) release_pending();
    if (!in_reasoning_ && !after_tag_) ready_.content += spaces_;
    spaces_.clear();
  }

  bool in_reasoning() const override { return in_reasoning_; }

 private:
  enum class Reading { kText, kCallStart, kCall, kCallList, kNamedCall, kBareCall, kDamagedCall };

  bool has_tagged_calls() const { return !syntax_.open.empty(); }
  bool may_be_bare_call() const { return syntax_.whole_reply && at_start_ && !in_reasoning_; }
  // Only the end of the turn shows whether a damaged call is one, so it holds up the stream. Thoughts never do.
  bool may_recover() const { return recovers_ && !in_reasoning_; }
  bool may_be_untagged_call() const {
    return may_recover() && recovery_.may_be_opening(pending_) && (pending_[0] == '<' || starts_line());
  }
  bool starts_line() const { return at_start_ || after_tag_ || spaces_.ends_with('\n') || released_line_; }

  // All that waited is ordinary text after all.
  void release_pending() {
    std::string& section = in_reasoning_ ? ready_.reasoning : ready_.content;
    section.append(held_).append(spaces_).append(pending_);
    released_line_ = (pending_.empty() ? spaces_ : pending_).ends_with('\n');
    held_.clear();
    held_calls_.clear();
    spaces_.clear();
    pending_.clear();
    reading_ = Reading::kText;
    at_start_ = after_tag_ = may_open_reasoning_ = false;
  }

  bool pending_may_be_tag() const {
    return (in_reasoning_ && think_.close.starts_with(pending_)) ||
           (may_open_reasoning_ && think_.open.starts_with(pending_)) ||
           ((has_tagged_calls() || may_be_bare_call()) &&
            (syntax_.open.starts_with(pending_) || syntax_.other_open.starts_with(pending_))) ||
           (may_be_bare_call() && pending_ == "{") || may_be_untagged_call();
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
    } else if (pending_ == think_.open || pending_ == think_.close) {
      switch_section(pending_ == think_.open);
    } else if (has_tagged_calls() && (pending_ == syntax_.open || pending_ == syntax_.other_open)) {
      reading_ = Reading::kCallStart;
      call_start_.clear();
      body_start_ = pending_.size();
    } else if (may_be_bare_call() && (pending_ == syntax_.other_open || pending_ == "{")) {
      reading_ = Reading::kBareCall;
    } else if (may_be_untagged_call() && recovery_.is_opening(pending_)) {
      reading_ = Reading::kDamagedCall;
    }
  }

  // The last byte ended the hope of a tag, but another may begin after the first character.
  void reject_last_byte() {
    const std::string rest(std::find_if_not(pending_.begin() + 1, pending_.end(), is_utf8_continuation),
                           pending_.end());
    pending_.resize(pending_.size() - rest.size());
    release_pending();
    for (const char again : rest) add(again);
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
    pending_ += byte;
    if (call_start_.empty() && is_reply_space(byte)) return;
    call_start_ += byte;
    const size_t name =
        syntax_.name_first ? std::ranges::find_if_not(call_start_, is_name_byte) - call_start_.begin() : 0;
    std::string_view start = std::string_view(call_start_).substr(name);
    if (name > 0) start = trimmed(start);
    if (start == syntax_.start) {
      reading_ = !syntax_.close.empty() ? Reading::kCall : name > 0 ? Reading::kNamedCall : Reading::kCallList;
      position_ = {};
      closing_tags_ = quoted_calls_ = 0;
    } else if (may_recover() && (call_start_ == "{" || call_start_ == "[" || recovery_.is_opening(call_start_))) {
      reading_ = Reading::kDamagedCall;
    } else if (may_recover() && recovery_.may_be_opening(call_start_)) {
      return;
    } else if (!syntax_.start.starts_with(start) || call_start_.size() > kLongestToolName) {
      pending_.resize(pending_.size() - call_start_.size());
      release_pending();
      for (const char again : std::exchange(call_start_, {})) add(again);
    }
  }

  void add_to_call(char byte) {
    pending_ += byte;
    position_.advance(byte);
    if (in_reasoning_ && pending_.ends_with(think_.close)) {
      pending_.resize(pending_.size() - think_.close.size());
      release_pending();
      return switch_section(false);
    }
    // A value quotes a whole call, or this call was never closed.
    if (may_recover() && syntax_.nests && pending_.ends_with(syntax_.open)) ++quoted_calls_;
    if (!pending_.ends_with(syntax_.close)) return;
    if (quoted_calls_ > 0) {
      --quoted_calls_;
      return;
    }
    // The closing tag may also stand inside a value.
    const std::string_view body =
        trimmed(std::string_view(pending_).substr(0, pending_.size() - syntax_.close.size()).substr(body_start_));
    switch (syntax_.body) {
      case CallBody::kJson:
        if (!position_.in_string()) end_calls(reader_.read_body(syntax_.body, body));
        return;
      case CallBody::kXml:
        if (!body.ends_with(kFunctionClose) && !body.ends_with(kParameterClose)) return;
        return end_if_read(body, recovers_ || unclosed_parameters(body) <= 0);
      default: return end_if_read(body, ++closing_tags_ == kMostClosingTags);
    }
  }

  void end_if_read(std::string_view body, bool is_last_chance) {
    std::vector<ToolCall> calls = reader_.read_body(syntax_.body, body);
    if (!calls.empty() || is_last_chance) end_calls(std::move(calls));
  }

  // With no closing tag, a JSON list ends at the first bracket outside its calls, and NAME[ARGS]{...} with its object.
  void add_to_unclosed_call(char byte) {
    pending_ += byte;
    position_.advance(byte);
    const bool named = reading_ == Reading::kNamedCall;
    if (byte != (named ? '}' : ']') || position_.in_string() || position_.depth() > 0) return;
    const std::string_view body = std::string_view(pending_).substr(body_start_);
    if (named && !contains(body, kMistralArguments)) return release_pending();
    end_calls(reader_.read_body(named ? syntax_.body : CallBody::kJsonList, body));
  }

  void end_calls(std::vector<ToolCall> calls) {
    if (calls.empty() && may_recover()) {
      reading_ = Reading::kDamagedCall;
      return;
    }
    if (calls.empty()) return release_pending();
    for (ToolCall& call : calls) (in_reasoning_ ? held_calls_ : ready_.tool_calls).push_back(std::move(call));
    if (in_reasoning_) held_.append(spaces_).append(pending_);
    spaces_.clear();
    pending_.clear();
    reading_ = Reading::kText;
    at_start_ = may_open_reasoning_ = false;
    after_tag_ = true;
  }

  void finish_open_call(Ending ending) {
    std::optional<Reply> recovered;
    if (ending == Ending::kByModel) recovered = recovery_.recover(pending_, at_start_);
    if (recovered) {
      end_calls(std::move(recovered->tool_calls));
      ready_.content += recovered->content;
    } else if (may_recover() && reading_ != Reading::kBareCall &&
               unclosed_parameters(std::string_view(pending_).substr(0, pending_.find(syntax_.open))) <= 0) {
      // Sound calls may have followed the damaged one, unless they are inside one of its values.
      recovers_ = false;
      reading_ = Reading::kText;
      for (const char again : std::exchange(pending_, {})) add(again);
    }
  }

  // Only the end of the reply shows whether it is a call, but a JSON answer is known by its first key.
  void add_to_bare_call(char byte) {
    pending_ += byte;
    if (byte != ':' || std::exchange(saw_first_key_, true) || pending_[0] != '{') return;
    const std::string_view key = trimmed(std::string_view(pending_).substr(1, pending_.size() - 2));
    if (key != R"("name")" && key != R"("type")" && key != R"("parameters")") release_pending();
  }

  void finish_bare_call() {
    ready_.tool_calls = reader_.read_body(
        syntax_.body, std::string_view(pending_).substr(pending_[0] == '{' ? 0 : syntax_.other_open.size()));
    if (ready_.tool_calls.empty()) return;
    spaces_.clear();
    pending_.clear();
    reading_ = Reading::kText;
  }

  ToolCallReader reader_;
  ToolSyntax syntax_;
  CallRecovery recovery_;
  ThinkTags think_;
  Reading reading_ = Reading::kText;
  bool may_open_reasoning_, in_reasoning_;
  bool after_tag_;        // no text has come since the last tag
  bool at_start_ = true;  // no text has come in this section
  bool saw_first_key_ = false, released_line_ = false, recovers_ = true;
  std::string held_;  // whole calls inside the think block, which are only thoughts if more follows
  std::vector<ToolCall> held_calls_;
  std::string spaces_, pending_, call_start_;
  JsonPosition position_;
  size_t body_start_ = 0;  // in pending_, past the opening tag
  int closing_tags_ = 0, quoted_calls_ = 0;
};

}  // namespace

ReplyParser::ReplyParser(const ReplyFormat& format, const Json* tools)
    : state_(format.tool_syntax.channels != nullptr ? make_harmony_splitter(format, tools)
                                                    : std::make_unique<TagSplitter>(format, tools)) {}
ReplyParser::~ReplyParser() = default;

Reply ReplyParser::add(std::string_view text) {
  for (const char byte : text) state_->add(byte);
  return state_->take();
}

Reply ReplyParser::finish(Ending ending) {
  state_->finish(ending);
  return state_->take();
}

bool ReplyParser::in_reasoning() const { return state_->in_reasoning(); }

}  // namespace bitsmith
