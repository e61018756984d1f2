#include "server/reply_stream.h"

#include <map>
#include <mutex>
#include <random>

namespace bitsmith {

std::string random_id(std::string_view prefix) {
  thread_local std::mt19937_64 random(std::random_device{}());
  return fmt::format("{}{:016x}{:08x}", prefix, random(), static_cast<uint32_t>(random()));
}

namespace {

class ReplyStream final : public Listener, public std::enable_shared_from_this<ReplyStream> {
 public:
  ReplyStream(ReplyRules rules, std::unique_ptr<ReplyWriter> writer, std::shared_ptr<LoggedExchange> exchange)
      : rules_(std::move(rules)), writer_(std::move(writer)), exchange_(std::move(exchange)) {}

  void on_accepted(const Batch& batch) override {
    const std::lock_guard lock(mutex_);
    choices_ = batch.choices;
    for (const std::vector<Token>& prompt : batch.prompts) usage().prompt_tokens += std::ssize(prompt);
    writer_->start(*exchange_, batch.size(), usage().prompt_tokens);
    exchange_->on_silence([weak = weak_from_this()] {
      if (const auto self = weak.lock()) self->keep_alive();
    });
  }

  bool on_event(int index, std::span<const Token> prompt, const Event& event) override {
    const std::lock_guard lock(mutex_);
    const auto [entry, is_first] = answers_.try_emplace(index);
    OpenAnswer& answer = entry->second;
    if (is_first && rules_.format) answer.parser.emplace(*rules_.format, rules_.tools.get());

    ReplyPiece piece{index, prompt, event, is_first, false, {.content = event.text}};
    if (answer.parser) parse(*answer.parser, piece);
    answer.calls += std::ssize(piece.reply.tool_calls);
    piece.stop = stop_cause(event, answer.calls);
    count(piece, answer);
    writer_->write(*exchange_, piece);
    if (piece.stop) answers_.erase(entry);
    return !piece.stop;
  }

  void on_finished() override {
    const std::lock_guard lock(mutex_);
    exchange_->respond(writer_->finish(*exchange_, usage()));
  }

  void on_failure(const ApiError& error) override {
    const std::lock_guard lock(mutex_);
    exchange_->refuse(error, writer_->fail(error));
  }

  bool abandoned() const override { return exchange_->ended_with() != 0; }

 private:
  struct OpenAnswer {
    std::optional<ReplyParser> parser;
    int64_t calls = 0;
    double decode_seconds = 0;
  };

  ReplyUsage& usage() { return exchange_->work().usage; }

  void keep_alive() {
    const std::lock_guard lock(mutex_);
    writer_->keep_alive(*exchange_);
  }

  void parse(ReplyParser& parser, ReplyPiece& piece) const {
    const Event& event = piece.event;
    const bool was_thinking = parser.in_reasoning();
    piece.reply = parser.add(event.text);
    piece.is_thought = event.token != kNoToken && (was_thinking || parser.in_reasoning());
    if (event.finish) piece.reply.append(parser.finish(event.is_stop_token ? Ending::kByModel : Ending::kCut));
    std::vector<ToolCall>& calls = piece.reply.tool_calls;
    if (rules_.one_tool_call && calls.size() > 1) calls.resize(1);
    while (piece.call_ids.size() < calls.size()) {
      piece.call_ids.push_back(rules_.format->tool_syntax.short_ids ? random_id("").substr(0, 9) : random_id("call_"));
    }
  }

  std::optional<StopCause> stop_cause(const Event& event, int64_t calls) const {
    if (calls > 0 && (rules_.one_tool_call || event.finish == Finish::kStop)) return StopCause::kToolCalls;
    if (!event.finish) return std::nullopt;
    if (event.finish == Finish::kLength) return StopCause::kLength;
    return event.stop_string.empty() ? StopCause::kEndOfTurn : StopCause::kStopString;
  }

  void count(const ReplyPiece& piece, OpenAnswer& answer) {
    RequestWork& work = exchange_->work();
    const Usage& so_far = piece.event.usage;
    if (piece.is_first && piece.index % choices_ == 0) {
      work.usage.cached_tokens += so_far.cached_tokens;
      work.prefilled_tokens += so_far.prompt_tokens - so_far.cached_tokens;
      work.prefill_seconds += so_far.prompt_seconds;
    }
    if (piece.event.token != kNoToken) ++work.usage.generated_tokens;
    if (piece.is_thought) ++work.usage.reasoning_tokens;
    if (!piece.is_first) ++work.decoded_tokens;
    work.decode_seconds += so_far.decode_seconds - std::exchange(answer.decode_seconds, so_far.decode_seconds);
    if (piece.stop) work.stop = piece.stop;
  }

  const ReplyRules rules_;
  const std::unique_ptr<ReplyWriter> writer_;
  const std::shared_ptr<LoggedExchange> exchange_;
  std::mutex mutex_;  // keep_alive() comes from the network thread
  std::map<int, OpenAnswer> answers_;
  int choices_ = 1;
};

}  // namespace

std::shared_ptr<Listener> make_reply_stream(ReplyRules rules, std::unique_ptr<ReplyWriter> writer,
                                            std::shared_ptr<LoggedExchange> exchange) {
  return std::make_shared<ReplyStream>(std::move(rules), std::move(writer), std::move(exchange));
}

}  // namespace bitsmith
