#include "server/openai_response.h"

#include <fmt/format.h>

#include <ctime>
#include <nlohmann/json.hpp>
#include <random>

#include "text/utf8.h"

namespace bitsmith {

namespace {

std::string random_id(std::string_view prefix) {
  thread_local std::mt19937_64 random(std::random_device{}());
  return fmt::format("{}{:016x}{:08x}", prefix, random(), static_cast<uint32_t>(random()));
}

// JSON has no infinity; OpenAI's specification gives this number for a token that is all but impossible.
double json_logprob(float logprob) { return logprob > -9999 ? logprob : -9999.0; }

// OpenAI spells a token that is part of a character as "bytes:\xf0\x9f", so that different tokens stay different.
std::string token_spelling(std::string_view bytes) {
  if (is_valid_utf8(bytes)) return std::string(bytes);
  std::string spelling = "bytes:";
  for (const char byte : bytes) spelling += fmt::format("\\x{:02x}", static_cast<uint8_t>(byte));
  return spelling;
}

class ResponseWriter : public Listener {
 public:
  ResponseWriter(ResponseStyle style, const ServedModel& model, std::shared_ptr<Exchange> exchange)
      : style_(std::move(style)),
        model_(model),
        exchange_(std::move(exchange)),
        parser_(style_.format, style_.tools.get()),
        short_call_ids_(style_.format.tool_syntax == ToolSyntax::kMistral),
        id_(random_id(chat() ? "chatcmpl-" : "cmpl-")) {}

  void on_accepted() override {
    if (!style_.stream) return;
    send_choice(chat() ? "delta" : "text", chat() ? Json{{"role", "assistant"}, {"content", ""}} : Json(""));
  }

  bool on_event(const Event& event) override {
    usage_ = event.usage;
    finish_ = event.finish.value_or(Finish::kStop);
    if (style_.logprobs && event.token != kNoToken && !event.is_stop_token) add_logprobs(event);
    characters_ += count_characters(event.text);
    const Reply piece = read_piece(event);
    if (!style_.stream) {
      whole_.append(piece);
    } else if (!piece.empty() || !logprobs_.is_null()) {
      send_choice(chat() ? "delta" : "text", chat() ? message_of(piece) : Json(piece.content));
    }
    calls_ += std::ssize(piece.tool_calls);
    return !style_.one_tool_call || calls_ == 0;
  }

  void on_finished() override {
    const char* reason = finish_ == Finish::kLength ? "length" : calls_ > 0 ? "tool_calls" : "stop";
    if (style_.stream) {
      send_choice(chat() ? "delta" : "text", chat() ? Json::object() : Json(""), reason);
      if (style_.include_usage) exchange_->send_event(body_of(Json::array(), usage_json()));
      return exchange_->respond({.body = "[DONE]"});
    }
    Json answer = whole_.content;
    if (chat()) {
      answer = {{"role", "assistant"}, {"content", calls_ > 0 ? Json() : Json("")}, {"refusal", nullptr}};
      answer.update(message_of(whole_));
    }
    exchange_->respond({.body = body_of(choices_of(chat() ? "message" : "text", answer, reason), usage_json())});
  }

  void on_failure(std::string_view message) override {
    exchange_->respond(error_response({500, std::string(message)}));
  }

  bool abandoned() const override { return exchange_->abandoned(); }

 private:
  bool chat() const { return style_.endpoint == Endpoint::kChat; }

  Reply read_piece(const Event& event) {
    if (!chat()) return {.content = event.text};
    const bool was_reasoning = parser_.in_reasoning();
    Reply piece = parser_.add(event.text);
    if (event.token != kNoToken && (was_reasoning || parser_.in_reasoning())) ++reasoning_tokens_;
    if (event.finish) piece.append(parser_.finish());
    if (style_.one_tool_call && piece.tool_calls.size() > 1) piece.tool_calls.resize(1);
    return piece;
  }

  Json message_of(const Reply& reply) const {
    Json message = Json::object();
    if (!reply.content.empty()) message["content"] = reply.content;
    // mlx-lm's name for it, and the one that most other clients read.
    for (const char* name : {"reasoning", "reasoning_content"}) {
      if (!reply.reasoning.empty()) message[name] = reply.reasoning;
    }
    int64_t index = calls_;
    for (const ToolCall& call : reply.tool_calls) {
      Json entry = {{"id", short_call_ids_ ? random_id("").substr(0, 9) : random_id("call_")},
                    {"type", "function"},
                    {"function", {{"name", call.name}, {"arguments", call.arguments}}}};
      if (style_.stream) entry["index"] = index++;
      message["tool_calls"].push_back(std::move(entry));
    }
    return message;
  }

  Json chat_logprob(Token token, float logprob) const {
    const std::string_view bytes = model_.tokenizer.token_bytes(token);
    Json numbers = Json::array();
    for (const char byte : bytes) numbers.push_back(static_cast<int>(static_cast<uint8_t>(byte)));
    return {{"token", token_spelling(bytes)}, {"logprob", json_logprob(logprob)}, {"bytes", std::move(numbers)}};
  }

  void add_logprobs(const Event& event) {
    if (chat()) {
      Json entry = chat_logprob(event.token, event.logprob), top = Json::array();
      for (const auto& [token, logprob] : event.top_logprobs) top.push_back(chat_logprob(token, logprob));
      entry["top_logprobs"] = std::move(top);
      if (logprobs_.is_null()) logprobs_ = {{"content", Json::array()}, {"refusal", nullptr}};
      logprobs_["content"].push_back(std::move(entry));
      return;
    }
    const auto spelling = [&](Token token) { return token_spelling(model_.tokenizer.token_bytes(token)); };
    Json top = Json::object();
    for (const auto& [token, logprob] : event.top_logprobs) top[spelling(token)] = json_logprob(logprob);
    top[spelling(event.token)] = json_logprob(event.logprob);
    logprobs_["tokens"].push_back(spelling(event.token));
    logprobs_["token_logprobs"].push_back(json_logprob(event.logprob));
    logprobs_["top_logprobs"].push_back(std::move(top));
    logprobs_["text_offset"].push_back(characters_);
  }

  Json usage_json() const {
    return {{"prompt_tokens", usage_.prompt_tokens},
            {"completion_tokens", usage_.generated_tokens},
            {"total_tokens", usage_.prompt_tokens + usage_.generated_tokens},
            {"prompt_tokens_details", {{"cached_tokens", usage_.cached_tokens}}},
            {"completion_tokens_details", {{"reasoning_tokens", reasoning_tokens_}}}};
  }

  // Takes the log-probabilities gathered so far with it.
  Json choices_of(const char* key, const Json& value, const char* reason) {
    Json choice = {{"index", 0}, {key, value}, {"finish_reason", reason == nullptr ? Json() : Json(reason)}};
    choice["logprobs"] = std::exchange(logprobs_, nullptr);
    Json choices = Json::array();
    choices.push_back(std::move(choice));
    return choices;
  }

  std::string body_of(Json choices, const Json& usage) const {
    const char* object = !chat() ? "text_completion" : style_.stream ? "chat.completion.chunk" : "chat.completion";
    Json body = {{"id", id_}, {"object", object}, {"created", created_}, {"model", model_.name}};
    if (!usage.is_null() || style_.include_usage) body["usage"] = usage;
    body["choices"] = std::move(choices);
    return dump_json(body);
  }

  void send_choice(const char* key, const Json& value, const char* reason = nullptr) {
    exchange_->send_event(body_of(choices_of(key, value, reason), nullptr));
  }

  const ResponseStyle style_;
  const ServedModel& model_;
  const std::shared_ptr<Exchange> exchange_;
  ReplyParser parser_;
  const bool short_call_ids_;  // Mistral's templates refuse any but nine letters and digits
  const std::string id_;
  const int64_t created_ = std::time(nullptr);

  Reply whole_;
  Json logprobs_;  // not yet sent
  Usage usage_;
  Finish finish_ = Finish::kStop;
  int64_t calls_ = 0, reasoning_tokens_ = 0;
  size_t characters_ = 0;
};

}  // namespace

std::unique_ptr<Listener> make_response_writer(const ResponseStyle& style, const ServedModel& model,
                                               std::shared_ptr<Exchange> exchange) {
  return std::make_unique<ResponseWriter>(style, model, std::move(exchange));
}

HttpResponse model_response(const ServedModel& model, int64_t created, bool as_list) {
  const Json entry = {{"id", model.name}, {"object", "model"}, {"created", created}, {"owned_by", "bitsmith"}};
  return {.body = dump_json(as_list ? Json{{"object", "list"}, {"data", Json::array({entry})}} : entry)};
}

HttpResponse error_response(const ApiError& error) {
  const auto text_or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  const Json details = {{"message", error.what()},
                        {"type", error.status >= 500 ? "server_error" : "invalid_request_error"},
                        {"param", text_or_null(error.param)},
                        {"code", text_or_null(error.code)}};
  return {error.status, dump_json({{"error", details}})};
}

}  // namespace bitsmith
