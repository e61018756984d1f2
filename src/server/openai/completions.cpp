// /v1/completions
#include <map>

#include "base/utf8.h"
#include "server/openai/common.h"
#include "server/shared_fields.h"
#include "text/detokenizer.h"

namespace bitsmith {

namespace {

class CompletionWriter final : public ChoiceWriter {
 public:
  CompletionWriter(Fields& fields, const ApiCall& call, const ServedModel& model, bool echo)
      : ChoiceWriter(fields, call, model, "cmpl-", "text_completion"),
        logprobs_(call.settings.top_logprobs.has_value()),
        echo_(echo),
        choices_(call.choices) {
    if (echo) prompts_ = std::get<1>(call.input);
  }

  void start(Exchange& exchange, int, int64_t) override {
    if (streams()) put(exchange, 0, "text", "");
  }

  void write(Exchange& exchange, const ReplyPiece& piece) override {
    Unsent& unsent = unsent_[piece.index];
    const Event& event = piece.event;
    if (echo_ && piece.is_first) add_prompt(piece, unsent);
    // A scorer that echoes takes the last entry for the generated token's, so a stop token must have one too.
    if (logprobs_ && event.token != kNoToken && (echo_ || !event.is_stop_token)) {
      add_logprobs(unsent, event.token, event.logprob, event.top_logprobs);
    }
    unsent.text += event.text;
    unsent.characters += count_characters(event.text);
    const auto send = [&](std::optional<StopCause> stop) {
      put(exchange, piece.index, "text", std::exchange(unsent.text, {}), std::exchange(unsent.logprobs, {}), stop);
    };
    if (streams() && (!unsent.text.empty() || !unsent.logprobs.is_null())) send({});
    if (piece.stop) send(piece.stop);
  }

 private:
  struct Unsent {
    std::string text;
    Json logprobs;
    size_t characters = 0;  // sent ones too
  };

  void add_prompt(const ReplyPiece& piece, Unsent& unsent) const {
    const auto* given = std::get_if<std::string>(&prompts_[piece.index / choices_]);
    unsent.text = given != nullptr ? *given : tokenizer().decode(piece.prompt);
    Detokenizer detokenizer(tokenizer());
    for (size_t i = 0; logprobs_ && i < piece.prompt.size(); ++i) {
      const Token token = piece.prompt[i];
      if (i == 0) {
        add_logprobs(unsent, token, std::nullopt, {});
      } else {
        const PromptLogprob& scored = piece.event.prompt_logprobs.at(i - 1);
        add_logprobs(unsent, token, scored.logprob, scored.top_logprobs);
      }
      const bool was_added =
          i == 0 && token == tokenizer().bos_token() && !unsent.text.starts_with(tokenizer().token_bytes(token));
      if (!was_added) unsent.characters += count_characters(detokenizer.add(token));
    }
    unsent.characters = count_characters(unsent.text);
  }

  // Nothing predicts a prompt's first token.
  void add_logprobs(Unsent& unsent, Token token, std::optional<float> logprob,
                    std::span<const TokenLogprob> rivals) const {
    const std::string spelling = token_spelling(tokenizer(), token);
    Json top;
    for (const TokenLogprob& rival : rivals)
      top.emplace(token_spelling(tokenizer(), rival.token), json_logprob(rival.logprob));
    if (logprob) top[spelling] = json_logprob(*logprob);
    unsent.logprobs["tokens"].push_back(spelling);
    unsent.logprobs["token_logprobs"].push_back(logprob ? Json(json_logprob(*logprob)) : Json());
    unsent.logprobs["top_logprobs"].push_back(std::move(top));
    unsent.logprobs["text_offset"].push_back(unsent.characters);
  }

  const bool logprobs_, echo_;
  const int choices_;
  std::vector<Prompt> prompts_;
  std::map<int, Unsent> unsent_;
};

Prompt read_prompt(const Fields& fields, const Json& prompt) {
  if (prompt.is_string()) return prompt.get<std::string>();
  const auto is_id = [](const Json& id) { return id.is_number_unsigned() && id.get<uint64_t>() <= INT32_MAX; };
  if (!prompt.is_array() || !std::all_of(prompt.begin(), prompt.end(), is_id)) {
    fields.refuse("prompt", "must be a text, an array of token ids, or an array of those");
  }
  return prompt.get<std::vector<Token>>();
}

std::vector<Prompt> read_prompts(Fields& fields, int choices) {
  const Json* given = fields.find("prompt");
  if (given == nullptr) fields.refuse("prompt", "is missing");
  if (!given->is_array() || given->empty() || given->front().is_number()) return {read_prompt(fields, *given)};
  if (std::ssize(*given) * choices > kMaxAnswers) {
    fields.refuse("prompt", fmt::format("asks for {} answers; the limit is {}", given->size() * choices, kMaxAnswers));
  }
  std::vector<Prompt> prompts;
  for (const Json& prompt : *given) prompts.push_back(read_prompt(fields, prompt));
  return prompts;
}

ApiCall read_completion_call(Fields& fields, const ServedModel& model) {
  ApiCall call = read_settings(fields, model);
  call.choices = read_choice_count(fields);
  call.input = read_prompts(fields, call.choices);
  fields.allow_only("suffix", R"([""])");
  // mlx-lm takes the chat endpoint's pair of fields here.
  if (const Json* logprobs = fields.find("logprobs"); logprobs != nullptr && logprobs->is_boolean()) {
    call.settings.top_logprobs = read_top_logprobs(fields);
  } else if (const auto count = fields.integer("logprobs", 0, kMaxTopLogprobs)) {
    call.settings.top_logprobs = static_cast<int>(*count);
  }
  Fields format = fields.nested("response_format"), holder = format.nested("json_schema");
  if (const std::optional<Json> schema = read_output_format(format, holder)) {
    call.settings.grammar = model.grammars.compile({.schema = &*schema});
  }
  const bool echo = fields.boolean("echo").value_or(false);
  call.settings.prompt_logprobs = echo && call.settings.top_logprobs;
  call.writer = std::make_unique<CompletionWriter>(fields, call, model, echo);
  return call;
}

}  // namespace

const Protocol kCompletionsProtocol = {read_completion_call, openai_error,
                                       [](const PromptTooLong& error) { return openai_too_long(error, "prompt"); }};

}  // namespace bitsmith
