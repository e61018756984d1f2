#pragma once

#include "server/protocol.h"

// What OpenAI's three APIs have in common.
namespace bitsmith {

HttpResponse openai_error(const ApiError& error, bool streaming = false);
ApiError openai_too_long(const PromptTooLong& error, std::string_view field);

// JSON has no infinity; OpenAI's specification gives -9999 for a token that is all but impossible.
inline double json_logprob(float logprob) { return logprob > -9999 ? logprob : -9999.0; }
// A token that is part of a character is "bytes:\xf0\x9f", so that different tokens stay different.
std::string token_spelling(const Tokenizer& tokenizer, Token token);
// The event's token with its log-probability, its bytes and its rivals.
Json logprob_entry(const Tokenizer& tokenizer, const Event& event);

// The frame of a chat completion or a text completion: a list of choices, whole or one in each chunk.
class ChoiceWriter : public ReplyWriter {
 public:
  HttpResponse finish(Exchange& exchange, const ReplyUsage& usage) override;
  HttpResponse fail(const ApiError& error) override { return openai_error(error); }

 protected:
  // Reads `stream_options`.
  ChoiceWriter(Fields& fields, const ApiCall& call, const ServedModel& model, std::string_view id_prefix,
               std::string_view object);

  bool streams() const { return stream_; }
  const Tokenizer& tokenizer() const { return model_.tokenizer; }
  // Sends the choice as a chunk, or keeps it for the body. `value` goes under `key`.
  void put(Exchange& exchange, int index, const char* key, Json value, Json logprobs = {},
           std::optional<StopCause> stop = {});

 private:
  std::string body_of(Json choices, const Json& usage) const;

  const ServedModel& model_;
  const bool stream_, include_usage_;
  const std::string id_, object_;
  const int64_t created_ = std::time(nullptr);
  Json choices_ = Json::array();
};

// `n`, and `best_of`, which may only repeat it.
int read_choice_count(Fields& fields);
// From the pair `logprobs` and `top_logprobs`.
std::optional<int> read_top_logprobs(Fields& fields);

}  // namespace bitsmith
