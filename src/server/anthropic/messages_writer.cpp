#include "server/anthropic/messages_writer.h"

namespace bitsmith {

namespace {

// Builds the message's blocks, and in a stream tells of each change to them.
class MessagesWriter final : public ReplyWriter {
 public:
  MessagesWriter(const ApiCall& call, const ServedModel& model)
      : stream_(call.stream),
        message_({{"id", random_id("msg_")},
                  {"type", "message"},
                  {"role", "assistant"},
                  {"model", model.name},
                  {"content", Json::array()},
                  {"stop_reason", nullptr},
                  {"stop_sequence", nullptr}}) {}

  void start(Exchange& exchange, int, int64_t prompt_tokens) override {
    message_["usage"] = usage_json({.prompt_tokens = prompt_tokens});
    send(exchange, "message_start", {{"message", message_}});
  }

  void keep_alive(Exchange& exchange) override { send(exchange, "ping", Json::object()); }

  void write(Exchange& exchange, const ReplyPiece& piece) override {
    add_text(exchange, "thinking", piece.reply.reasoning);
    add_text(exchange, "text", piece.reply.content);
    for (size_t i = 0; i < piece.call_ids.size(); ++i) {
      const ToolCall& call = piece.reply.tool_calls[i];
      open_block(exchange,
                 {{"type", "tool_use"}, {"id", piece.call_ids[i]}, {"name", call.name}, {"input", Json::object()}});
      send_delta(exchange, {{"type", "input_json_delta"}, {"partial_json", call.arguments}});
      block_["input"] = Json::parse(call.arguments);
      close_block(exchange);
    }
    if (!piece.stop) return;
    close_block(exchange);
    constexpr const char* kReasons[] = {"end_turn", "stop_sequence", "tool_use", "max_tokens"};
    message_["stop_reason"] = kReasons[static_cast<int>(*piece.stop)];
    if (piece.stop == StopCause::kStopString) message_["stop_sequence"] = piece.event.stop_string;
  }

  HttpResponse finish(Exchange& exchange, const ReplyUsage& usage) override {
    message_["usage"] = usage_json(usage);
    if (!stream_) return {.body = dump_json(message_)};
    send(exchange, "message_delta",
         {{"delta", {{"stop_reason", message_["stop_reason"]}, {"stop_sequence", message_["stop_sequence"]}}},
          {"usage", message_["usage"]}});
    return {.body = R"({"type":"message_stop"})", .event = "message_stop"};
  }

  HttpResponse fail(const ApiError& error) override { return anthropic_error(error); }

 private:
  // Here the prompt's length is the sum of the three counts of input.
  static Json usage_json(const ReplyUsage& usage) {
    return {{"input_tokens", usage.prompt_tokens - usage.cached_tokens},
            {"cache_creation_input_tokens", 0},
            {"cache_read_input_tokens", usage.cached_tokens},
            {"output_tokens", usage.generated_tokens}};
  }

  void send(Exchange& exchange, std::string_view type, const Json& fields) const {
    if (!stream_) return;
    Json event = {{"type", type}};
    event.update(fields);
    exchange.send_event(type, dump_json(event));
  }

  size_t block_index() const { return message_.at("content").size(); }

  void send_delta(Exchange& exchange, Json delta) const {
    send(exchange, "content_block_delta", {{"index", block_index()}, {"delta", std::move(delta)}});
  }

  void open_block(Exchange& exchange, Json block) {
    close_block(exchange);
    block_ = std::move(block);
    send(exchange, "content_block_start", {{"index", block_index()}, {"content_block", block_}});
  }

  void close_block(Exchange& exchange) {
    if (block_.is_null()) return;
    if (block_.contains("signature")) {
      // It proves nothing and is never checked, but clients send back only thinking that has one.
      block_["signature"] = random_id("");
      send_delta(exchange, {{"type", "signature_delta"}, {"signature", block_["signature"]}});
    }
    send(exchange, "content_block_stop", {{"index", block_index()}});
    message_["content"].push_back(std::exchange(block_, {}));
  }

  // The type of the block is also the name of its text.
  void add_text(Exchange& exchange, const std::string& type, const std::string& text) {
    if (text.empty()) return;
    if (!block_.contains(type)) {
      Json block = {{"type", type}, {type, ""}};
      if (type == "thinking") block["signature"] = "";
      open_block(exchange, std::move(block));
    }
    block_[type].get_ref<std::string&>() += text;
    send_delta(exchange, {{"type", type + "_delta"}, {type, text}});
  }

  const bool stream_;
  Json message_, block_;  // the block is null between blocks
};

const char* anthropic_error_type(int status) {
  switch (status) {
    case 401: return "authentication_error";
    case 403: return "permission_error";
    case 404: return "not_found_error";
    case 413: return "request_too_large";
    case 503: return "overloaded_error";
    default: return status >= 500 ? "api_error" : "invalid_request_error";
  }
}

}  // namespace

std::unique_ptr<ReplyWriter> make_messages_writer(const ApiCall& call, const ServedModel& model) {
  return std::make_unique<MessagesWriter>(call, model);
}

HttpResponse anthropic_error(const ApiError& error, bool) {
  const Json details = {{"type", anthropic_error_type(error.status)}, {"message", error.what()}};
  return {.status = error.status, .body = dump_json({{"type", "error"}, {"error", details}}), .event = "error"};
}

}  // namespace bitsmith
