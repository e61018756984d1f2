// The replies of gpt-oss and Muse Glimmer: messages of the form HEADER<|message|>BODY and an end, where the header
// names a channel or a recipient. The prompt has opened the first header, and the token that ends the turn is not in
// the text.
#include <algorithm>

#include "base/utf8.h"
#include "text/reply_splitter.h"
#include "text/tool_calls.h"

namespace bitsmith {

namespace {

constexpr std::string_view kHeaderEnd = "<|message|>";

// gpt-oss's other recipients are tools of the model's own training, which nobody here offers.
constexpr std::string_view kOffered = "functions.";
// Text that goes on for longer without a body is no header.
constexpr size_t kLongestHeader = 256;

// The word after the last `mark`.
std::string_view header_field(std::string_view header, std::string_view mark) {
  const size_t place = header.rfind(mark);
  if (place == std::string_view::npos) return {};
  header.remove_prefix(place + mark.size());
  return header.substr(0, header.find_first_of(" \n<"));
}

class HarmonySplitter final : public ReplySplitter {
 public:
  HarmonySplitter(const ReplyFormat& format, const Json* tools)
      : reader_(tools),
        ends_(format.tool_syntax.channels->ends),
        by_recipient_(format.tool_syntax.body == CallBody::kAtem),
        part_(format.has_reasoning ? Part::kHeader : Part::kContent) {}

  void add(char byte) override {
    if (part_ == Part::kHeader) return add_to_header(byte);
    pending_ += byte;
    if (!is_json_) is_json_ = !in_reasoning() && contains(R"({[")", {&byte, 1});
    if (*is_json_) position_.advance(byte);
    for (const std::string_view end : ends_) {
      // A grammar lets a string hold any text.
      if (!pending_.ends_with(end) || position_.in_string()) continue;
      pending_.resize(pending_.size() - end.size());
      end_message();
      if (end == kHarmonyChannel) header_ = kHarmonyChannel;
      return;
    }
    if (part_ == Part::kCall) return;
    // Only what may begin an end mark has to wait.
    const size_t last = std::min(pending_.rfind('<'), pending_.size());
    const std::string_view tail = std::string_view(pending_).substr(last);
    const bool waits = std::ranges::any_of(ends_, [&](std::string_view end) { return end.starts_with(tail); });
    release(waits ? last : pending_.size());
  }

  void finish(Ending) override { part_ == Part::kHeader ? keep_unmarked_text() : end_message(); }

  bool in_reasoning() const override { return part_ == Part::kReasoning; }

 private:
  enum class Part { kHeader, kReasoning, kContent, kCall };

  void add_to_header(char byte) {
    header_ += byte;
    const auto ends_header = [&](std::string_view end) { return end != kHarmonyChannel && header_.ends_with(end); };
    if (header_.ends_with(kHeaderEnd)) {
      const std::string_view recipient = header_field(header_, "to=");
      start_body(by_recipient_ ? !recipient.empty() && recipient != "self" && recipient != "user"
                               : recipient.starts_with(kOffered));
    } else if (const auto end = std::ranges::find_if(ends_, ends_header); end != ends_.end()) {
      // A spoiled header, after which the model starts again.
      header_.resize(header_.size() - end->size());
      keep_unmarked_text();
    } else if (header_.size() > kLongestHeader && incomplete_utf8_suffix(header_) == 0) {
      start_body(false);
      pending_ += std::exchange(header_, {});
    }
  }

  void start_body(bool is_call) {
    is_json_.reset();
    position_ = {};
    const bool thinks = by_recipient_ ? header_field(header_, "to=") == "self"
                                      : header_field(header_, kHarmonyChannel).starts_with("analysis");
    part_ = is_call ? Part::kCall : thinks ? Part::kReasoning : Part::kContent;
    if (!is_call && std::exchange(has_text_[thinks ? 1 : 0], true)) pending_ = "\n";
  }

  // A header without a body says nothing, but text without any mark is an answer.
  void keep_unmarked_text() {
    std::string_view text = trimmed(header_);
    if (text.starts_with("assistant")) text = trimmed(text.substr(std::string_view("assistant").size()));
    const bool is_header = contains(header_, "<|") || (text.empty() && !trimmed(header_).empty()) ||
                           text.starts_with("to=") || contains(text, "to=functions");
    if (!is_header) ready_.content += header_;
    header_.clear();
  }

  void release(size_t count) {
    (in_reasoning() ? ready_.reasoning : ready_.content).append(pending_, 0, count);
    pending_.erase(0, count);
  }

  std::vector<ToolCall> read_calls() const {
    if (by_recipient_) return reader_.read_body(CallBody::kAtem, pending_);
    const auto call = ToolCallReader::read_arguments(header_field(header_, "to=").substr(kOffered.size()), pending_);
    return call ? std::vector{*call} : std::vector<ToolCall>();
  }

  void end_message() {
    if (part_ == Part::kCall) {
      const std::vector<ToolCall> calls = reader_.has_tools() ? read_calls() : std::vector<ToolCall>();
      ready_.tool_calls.insert(ready_.tool_calls.end(), calls.begin(), calls.end());
      pending_ = calls.empty() ? header_ + pending_ : "";
    }
    release(pending_.size());
    header_.clear();
    part_ = Part::kHeader;
  }

  ToolCallReader reader_;
  std::span<const std::string_view> ends_;
  bool by_recipient_;  // and there are no channels
  Part part_;
  bool has_text_[2] = {};  // content, reasoning
  std::string header_, pending_;
  std::optional<bool> is_json_;  // by the body's first byte
  JsonPosition position_;
};

}  // namespace

std::unique_ptr<ReplySplitter> make_harmony_splitter(const ReplyFormat& format, const Json* tools) {
  return std::make_unique<HarmonySplitter>(format, tools);
}

}  // namespace bitsmith
