#include "server/openai/common.h"

#include "base/utf8.h"

namespace bitsmith {

HttpResponse openai_error(const ApiError& error, bool) {
  const auto text_or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  const Json details = {{"message", error.what()},
                        {"type", error.status >= 500 ? "server_error" : "invalid_request_error"},
                        {"param", text_or_null(error.param)},
                        {"code", text_or_null(error.code)}};
  return {error.status, dump_json({{"error", details}})};
}

ApiError openai_too_long(const PromptTooLong& error, std::string_view field) {
  return {400,
          fmt::format("this model's maximum context length is {} tokens, answer included, but the prompt has {}{} "
                      "tokens; shorten it",
                      error.context, error.estimated ? "about " : "", error.tokens),
          std::string(field), "context_length_exceeded"};
}

std::string token_spelling(const Tokenizer& tokenizer, Token token) {
  const std::string_view bytes = tokenizer.token_bytes(token);
  if (is_valid_utf8(bytes)) return std::string(bytes);
  std::string spelling = "bytes:";
  for (const char byte : bytes) spelling += fmt::format("\\x{:02x}", static_cast<uint8_t>(byte));
  return spelling;
}

Json logprob_entry(const Tokenizer& tokenizer, const Event& event) {
  const auto describe = [&](Token token, float logprob) -> Json {
    Json bytes = Json::array();
    for (const char byte : tokenizer.token_bytes(token)) bytes.push_back(static_cast<int>(static_cast<uint8_t>(byte)));
    return {
        {"token", token_spelling(tokenizer, token)}, {"logprob", json_logprob(logprob)}, {"bytes", std::move(bytes)}};
  };
  Json entry = describe(event.token, event.logprob), top = Json::array();
  for (const auto& [token, logprob] : event.top_logprobs) top.push_back(describe(token, logprob));
  entry["top_logprobs"] = std::move(top);
  return entry;
}

ChoiceWriter::ChoiceWriter(Fields& fields, const ApiCall& call, const ServedModel& model, std::string_view id_prefix,
                           std::string_view object)
    : model_(model),
      stream_(call.stream),
      include_usage_(fields.nested("stream_options").boolean("include_usage").value_or(false)),
      id_(random_id(id_prefix)),
      object_(object) {}

void ChoiceWriter::put(Exchange& exchange, int index, const char* key, Json value, Json logprobs,
                       std::optional<StopCause> stop) {
  Json choice = {
      {"index", index}, {key, std::move(value)}, {"finish_reason", nullptr}, {"logprobs", std::move(logprobs)}};
  if (stop) {
    choice["finish_reason"] = stop == StopCause::kLength      ? "length"
                              : stop == StopCause::kToolCalls ? "tool_calls"
                                                              : "stop";
  }
  if (stream_) return exchange.send_event("", body_of(Json::array({std::move(choice)}), nullptr));
  choices_[index] = std::move(choice);
}

HttpResponse ChoiceWriter::finish(Exchange& exchange, const ReplyUsage& usage) {
  const Json counts = {{"prompt_tokens", usage.prompt_tokens},
                       {"completion_tokens", usage.generated_tokens},
                       {"total_tokens", usage.prompt_tokens + usage.generated_tokens},
                       {"prompt_tokens_details", {{"cached_tokens", usage.cached_tokens}}},
                       {"completion_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}}};
  if (!stream_) return {.body = body_of(std::move(choices_), counts)};
  if (include_usage_) exchange.send_event("", body_of(Json::array(), counts));
  return {.body = "[DONE]"};
}

std::string ChoiceWriter::body_of(Json choices, const Json& usage) const {
  Json body = {{"id", id_}, {"object", object_}, {"created", created_}, {"model", model_.name}};
  if (!usage.is_null() || include_usage_) body["usage"] = usage;
  body["choices"] = std::move(choices);
  return dump_json(body);
}

int read_choice_count(Fields& fields) {
  const int64_t count = fields.integer("n", 1, kMaxChoices).value_or(1);
  fields.allow_only("best_of", fmt::format("[{}, 1]", count));
  return static_cast<int>(count);
}

std::optional<int> read_top_logprobs(Fields& fields) {
  // mlx-lm's default is -1.
  const auto count = static_cast<int>(fields.integer("top_logprobs", -1, kMaxTopLogprobs).value_or(0));
  if (fields.boolean("logprobs").value_or(false)) return std::max(count, 0);
  if (count > 0) fields.refuse("top_logprobs", "needs 'logprobs' to be true");
  return std::nullopt;
}

}  // namespace bitsmith
