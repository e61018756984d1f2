#include "server/openai/responses_writer.h"

namespace bitsmith {

namespace {

// Builds the response's items, and in a stream tells of each change to them.
class ResponsesWriter final : public ReplyWriter {
 public:
  ResponsesWriter(const ApiCall& call, const ServedModel& model, const Json& echoed, ClientTools tools)
      : tokenizer_(model.tokenizer),
        stream_(call.stream),
        with_logprobs_(call.settings.top_logprobs.has_value()),
        tools_(std::move(tools)),
        response_({{"id", random_id("resp_")},
                   {"object", "response"},
                   {"created_at", std::time(nullptr)},
                   {"model", model.name},
                   {"status", "in_progress"},
                   {"error", nullptr},
                   {"incomplete_details", nullptr},
                   {"output", Json::array()},
                   {"usage", nullptr},
                   {"store", false}}) {
    response_.update(echoed);
  }

  void start(Exchange& exchange, int, int64_t) override {
    send(exchange, "response.created", {{"response", response_}});
    keep_alive(exchange);
  }

  void keep_alive(Exchange& exchange) override { send(exchange, "response.in_progress", {{"response", response_}}); }

  void write(Exchange& exchange, const ReplyPiece& piece) override {
    if (with_logprobs_ && !piece.is_thought && piece.event.token != kNoToken && !piece.event.is_stop_token) {
      unsent_logprobs_.push_back(logprob_entry(tokenizer_, piece.event));
    }
    add_text(exchange, Open::kReasoning, piece.reply.reasoning);
    add_text(exchange, Open::kMessage, piece.reply.content);
    for (size_t i = 0; i < piece.call_ids.size(); ++i) add_call(exchange, piece.call_ids[i], piece.reply.tool_calls[i]);
    if (!piece.stop) return;
    cut_ = piece.stop == StopCause::kLength;
    // Agents take a turn without a message or a call for one that has not ended.
    if (!cut_ && !answered_) open_text(exchange, Open::kMessage);
    close_text(exchange);
  }

  HttpResponse finish(Exchange&, const ReplyUsage& usage) override {
    response_["usage"] = {{"input_tokens", usage.prompt_tokens},
                          {"input_tokens_details", {{"cached_tokens", usage.cached_tokens}, {"cache_write_tokens", 0}}},
                          {"output_tokens", usage.generated_tokens},
                          {"output_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}},
                          {"total_tokens", usage.prompt_tokens + usage.generated_tokens}};
    if (cut_) response_["incomplete_details"] = {{"reason", "max_output_tokens"}};
    return end(200, status());
  }

  HttpResponse fail(const ApiError& error) override {
    if (!stream_) return openai_error(error);
    response_["error"] = {{"code", error.status >= 500 ? "server_error" : "invalid_prompt"}, {"message", error.what()}};
    return end(error.status, "failed");
  }

 private:
  enum class Open { kNothing, kReasoning, kMessage };

  const char* status() const { return cut_ ? "incomplete" : "completed"; }

  std::string event_of(const std::string& type, const Json& fields) {
    Json event = {{"type", type}, {"sequence_number", sequence_++}};
    event.update(fields);
    return dump_json(event);
  }

  void send(Exchange& exchange, const std::string& type, const Json& fields) {
    if (stream_) exchange.send_event(type, event_of(type, fields));
  }

  HttpResponse end(int http_status, const std::string& outcome) {
    response_["status"] = outcome;
    response_["output"] = std::move(output_);
    const std::string type = "response." + outcome;
    return {.status = http_status,
            .body = stream_ ? event_of(type, {{"response", response_}}) : dump_json(response_),
            .event = type};
  }

  // An event about the item that is being written.
  void send_change(Exchange& exchange, const std::string& type, Json fields) {
    fields["item_id"] = item_["id"];
    fields["output_index"] = output_.size();
    if (open_ != Open::kNothing) fields["content_index"] = 0;
    send(exchange, type, fields);
  }

  void open_item(Exchange& exchange, Json item) {
    item_ = std::move(item);
    item_["status"] = "in_progress";
    answered_ = answered_ || item_["type"] != "reasoning";
    send(exchange, "response.output_item.added", {{"output_index", output_.size()}, {"item", item_}});
  }

  void close_item(Exchange& exchange) {
    item_["status"] = status();
    send(exchange, "response.output_item.done", {{"output_index", output_.size()}, {"item", item_}});
    output_.push_back(std::move(item_));
  }

  std::string text_event(std::string_view stage) const {
    return fmt::format("response.{}.{}", part_.at("type").get<std::string>(), stage);
  }

  void open_text(Exchange& exchange, Open kind) {
    if (open_ == kind) return;
    close_text(exchange);
    const Json none = Json::array();
    if (kind == Open::kReasoning) {
      open_item(exchange, {{"id", random_id("rs_")}, {"type", "reasoning"}, {"summary", none}, {"content", none}});
      part_ = {{"type", "reasoning_text"}, {"text", ""}};
    } else {
      open_item(exchange, {{"id", random_id("msg_")}, {"type", "message"}, {"role", "assistant"}, {"content", none}});
      part_ = {{"type", "output_text"}, {"text", ""}, {"annotations", none}, {"logprobs", none}};
    }
    open_ = kind;
    send_change(exchange, "response.content_part.added", {{"part", part_}});
  }

  Json take_logprobs() {
    for (const Json& entry : unsent_logprobs_) part_["logprobs"].push_back(entry);
    return std::exchange(unsent_logprobs_, Json::array());
  }

  void add_text(Exchange& exchange, Open kind, const std::string& text) {
    if (text.empty()) return;
    open_text(exchange, kind);
    part_["text"].get_ref<std::string&>() += text;
    Json change = {{"delta", text}};
    if (kind == Open::kMessage) change["logprobs"] = take_logprobs();
    send_change(exchange, text_event("delta"), std::move(change));
  }

  void close_text(Exchange& exchange) {
    if (open_ == Open::kNothing) return;
    Json whole = {{"text", part_["text"]}};
    if (open_ == Open::kMessage) {
      take_logprobs();
      whole["logprobs"] = part_["logprobs"];
    }
    send_change(exchange, text_event("done"), std::move(whole));
    send_change(exchange, "response.content_part.done", {{"part", part_}});
    item_["content"].push_back(std::move(part_));
    open_ = Open::kNothing;
    close_item(exchange);
  }

  // A model may get the argument's name wrong, and then the client is given all that it wrote.
  static std::string custom_input(const ToolCall& call) {
    const Json arguments = Json::parse(call.arguments);
    const Json input = arguments.value(kCustomInput, Json());
    return input.is_string() ? input.get<std::string>() : call.arguments;
  }

  void add_call(Exchange& exchange, const std::string& id, const ToolCall& call) {
    unsent_logprobs_.clear();
    close_text(exchange);
    const auto found = tools_.find(call.name);
    const ClientTool tool = found != tools_.end() ? found->second : ClientTool{call.name};
    const std::string type = tool.custom ? "custom_tool_call" : "function_call";
    const std::string key = tool.custom ? "input" : "arguments",
                      text = tool.custom ? custom_input(call) : call.arguments;
    Json item = {{"id", random_id(tool.custom ? "ctc_" : "fc_")},
                 {"type", type},
                 {"call_id", id},
                 {"name", tool.name},
                 {key, ""}};
    if (!tool.name_space.empty()) item["namespace"] = tool.name_space;
    open_item(exchange, std::move(item));
    send_change(exchange, fmt::format("response.{}_{}.delta", type, key), {{"delta", text}});
    send_change(exchange, fmt::format("response.{}_{}.done", type, key), {{key, text}, {"name", tool.name}});
    item_[key] = text;
    close_item(exchange);
  }

  const Tokenizer& tokenizer_;
  const bool stream_, with_logprobs_;
  const ClientTools tools_;
  Json response_;  // without its output until the end
  Json output_ = Json::array(), item_, part_, unsent_logprobs_ = Json::array();
  Open open_ = Open::kNothing;
  int64_t sequence_ = 0;
  bool cut_ = false, answered_ = false;
};

}  // namespace

std::unique_ptr<ReplyWriter> make_responses_writer(const ApiCall& call, const ServedModel& model, const Json& echoed,
                                                   ClientTools tools) {
  return std::make_unique<ResponsesWriter>(call, model, echoed, std::move(tools));
}

HttpResponse responses_error(const ApiError& error, bool streaming) {
  HttpResponse response = openai_error(error);
  if (!streaming) return response;
  // The specification has the flat fields, and OpenAI's own client raises on the nested ones.
  Json event = Json::parse(response.body);
  event.update(
      {{"type", "error"}, {"code", "server_error"}, {"message", error.what()}, {"sequence_number", INT32_MAX}});
  return {.status = error.status, .body = dump_json(event), .event = "error"};
}

}  // namespace bitsmith
