#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "server/loopback.h"
#include "server/openai_response.h"

namespace bitsmith {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

ApiCall parse_chat_with(std::string_view more_fields) {
  static const ServedModel model = testing::tiny_served_model();
  Json body = parse_json(R"({"messages": [{"role": "user", "content": "hi"}]})", "test");
  body.update(parse_json(fmt::format("{{{}}}", more_fields), "test"));
  return parse_api_call(Endpoint::kChat, dump_json(body), model);
}

TEST(OpenAiRequest, NamesEachFieldThatItCannotHonour) {
  for (const auto& [fields, param] : std::vector<std::pair<const char*, const char*>>{
           {R"("response_format": {"type": "json_schema", "json_schema": {}})", "response_format"},
           {R"("response_format": {"type": "json_object"})", "response_format"},
           {R"("n": 2)", "n"},
           {R"("tool_choice": "required")", "tool_choice"},
           {R"("tools": [{"function": {"name": "f", "strict": true}}])", "tools[0].function.strict"},
           {R"("tools": [{"function": {"name": "f"}}])", "tools"},  // the template knows no tools
           {R"("tools": [7])", "tools[0].function"},
           {R"("stream_options": {"other": 1})", "stream_options.other"},
           {R"("adapters": "/some/folder")", "adapters"},
           {R"("model": "../other")", "model"},
           {R"("temperature": "hot")", "temperature"},
           {R"("top_p": 1.5)", "top_p"},
           {R"("max_tokens": 2.5)", "max_tokens"},
           {R"("seed": 1e30)", "seed"},
           {R"("top_logprobs": 3)", "top_logprobs"},
           {R"("logit_bias": {"x": 1})", "logit_bias"},
           {R"("stop": [1])", "stop"},
           {R"("messages": [])", "messages"}}) {
    try {
      parse_chat_with(fields);
      ADD_FAILURE() << "accepted " << fields;
    } catch (const ApiError& error) {
      EXPECT_EQ(error.param, param);
      EXPECT_THAT(error.what(), HasSubstr(param));
    }
  }
}

TEST(OpenAiRequest, TakesNullsAndValuesThatAskForNothing) {
  const ApiCall call = parse_chat_with(
      R"("model": "any/name", "n": 1, "audio": null, "seed": -1, "response_format": {"type": "text"}, "tools": [],
         "stop": "end", "top_k": -1, "max_tokens": 9, "max_completion_tokens": 7.0, "logit_bias": {"65": -100})");
  EXPECT_THAT(call.request.stop_strings, ElementsAre("end"));
  EXPECT_EQ(call.request.max_tokens, 7);
  EXPECT_EQ(call.request.sampling.top_k, 0);
  EXPECT_EQ(call.request.sampling.seed, UINT64_MAX);
  EXPECT_THAT(call.request.sampling.logit_bias, ElementsAre(std::pair{65, -100.0F}));
}

TEST(OpenAiRequest, AnyValueInAnyFieldIsTakenOrRefusedAsBadInput) {
  const std::vector<const char*> values = {"true",
                                           "-1",
                                           "1e308",
                                           "18446744073709551615",
                                           R"("")",
                                           R"("none")",
                                           "[]",
                                           "{}",
                                           "[null]",
                                           "[[1]]",
                                           R"([{"role": 1, "reasoning": 2}])",
                                           R"([{"function": {"name": 3}}])",
                                           R"({"1": []})"};
  int refused = 0;
  for (const char* name : {"messages", "model", "stop", "seed", "max_tokens", "top_k", "logit_bias", "logprobs",
                           "tools", "tool_choice", "stream_options", "chat_template_kwargs", "reasoning_effort", "n"}) {
    for (const char* value : values) {
      try {
        parse_chat_with(fmt::format(R"("{}": {})", name, value));
      } catch (const ApiError&) {
        ++refused;
      } catch (const Error& error) {
        EXPECT_EQ(error.kind(), ErrorKind::kInput);
      }
    }
  }
  EXPECT_GT(refused, 100);
}

struct RecordingExchange : Exchange {
  void add_header(std::string, std::string) override {}
  void respond(HttpResponse response) override { sent.push_back(std::move(response.body)); }
  void send_event(std::string data) override { sent.push_back(std::move(data)); }
  bool abandoned() const override { return false; }

  std::vector<std::string> sent;
};

// What a client is sent for a model that writes `pieces`, one a token.
std::vector<std::string> respond_with(ResponseStyle style, const std::vector<std::string>& pieces, Finish finish) {
  static const ServedModel model = testing::tiny_served_model();
  style.format = {ToolSyntax::kTaggedJson, true, true};
  style.tools =
      std::make_shared<const Json>(parse_json(R"([{"type": "function", "function": {"name": "f"}}])", "test"));
  const auto exchange = std::make_shared<RecordingExchange>();
  const auto writer = make_response_writer(style, model, exchange);
  writer->on_accepted();
  Event event{.token = 'a'};
  for (const std::string& piece : pieces) {
    event.text = piece;
    if (++event.usage.generated_tokens == std::ssize(pieces)) event.finish = finish;
    if (!writer->on_event(event)) break;
  }
  writer->on_finished();
  return exchange->sent;
}

constexpr const char* kWholeCall = "<tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>";

TEST(OpenAiResponse, AStreamHasTextAsItIsMadeThenTheReasonThenUsageThenDone) {
  const auto sent = respond_with({.stream = true, .include_usage = true},
                                 {"hm", "</think>", "one", kWholeCall, kWholeCall}, Finish::kStop);
  ASSERT_EQ(sent.size(), 8);
  const auto choice = [&](int index) { return parse_json(sent[index], "chunk").at("choices").at(0); };
  EXPECT_EQ(choice(0)["delta"]["role"], "assistant");
  EXPECT_EQ(choice(1)["delta"]["reasoning"], "hm");
  EXPECT_EQ(choice(2)["delta"]["content"], "one");
  EXPECT_EQ(choice(3)["delta"]["tool_calls"][0]["index"], 0);
  EXPECT_EQ(choice(4)["delta"]["tool_calls"][0]["index"], 1);
  for (int index = 0; index < 5; ++index) EXPECT_TRUE(choice(index)["finish_reason"].is_null());
  EXPECT_EQ(choice(5)["finish_reason"], "tool_calls");
  Json usage = parse_json(sent[6], "chunk");
  EXPECT_EQ(usage["choices"], Json::array());
  EXPECT_EQ(usage["usage"]["completion_tokens"], 5);
  EXPECT_EQ(usage["usage"]["completion_tokens_details"]["reasoning_tokens"], 2);
  EXPECT_EQ(sent[7], "[DONE]");
}

TEST(OpenAiResponse, HalfACallIsNoCall) {
  const auto sent = respond_with({}, {"</think>", "<tool_call>\n{\"name\": \"f\", \"argu"}, Finish::kLength);
  Json choice = parse_json(sent.at(0), "body")["choices"][0];
  EXPECT_EQ(choice["finish_reason"], "length");
  EXPECT_FALSE(choice["message"].contains("tool_calls"));
}

TEST(OpenAiResponse, WithoutParallelCallsTheFirstEndsTheTurn) {
  const auto sent = respond_with({.one_tool_call = true}, {"</think>", kWholeCall, kWholeCall, "x"}, Finish::kLength);
  Json choice = parse_json(sent.at(0), "body")["choices"][0];
  EXPECT_EQ(choice["finish_reason"], "tool_calls");
  EXPECT_EQ(choice["message"]["tool_calls"].size(), 1);
  EXPECT_TRUE(choice["message"]["content"].is_null());
}

}  // namespace
}  // namespace bitsmith
