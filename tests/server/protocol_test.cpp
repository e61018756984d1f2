#include "server/protocol.h"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <random>

#include "base/error.h"
#include "server/loopback.h"
#include "server/reply_stream.h"
#include "support/tool_syntax.h"

namespace bitsmith {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

const ServedModel& served() {
  static const ServedModel model = testing::tiny_served_model();
  return model;
}

ApiCall read_with(const Protocol& protocol, std::string_view more_fields) {
  Json body = parse_json(&protocol == &kResponsesProtocol     ? R"({"input": "hi"})"
                         : &protocol == &kCompletionsProtocol ? R"({"prompt": "hi"})"
                                                              : R"({"messages": [{"role": "user", "content": "hi"}]})",
                         "test");
  body.update(parse_json(fmt::format("{{{}}}", more_fields), "test"));
  return read_api_call(protocol, dump_json(body), served());
}

TEST(Protocols, NameEachFieldThatTheyCannotHonour) {
  const Protocol *chat = &kChatProtocol, *text = &kCompletionsProtocol;
  const Protocol *responses = &kResponsesProtocol, *messages = &kMessagesProtocol;
  for (const auto& [protocol, fields, param] : std::vector<std::tuple<const Protocol*, const char*, const char*>>{
           {chat, R"("response_format": {"type": "json_schema", "json_schema": {}})",
            "response_format.json_schema.schema"},
           {chat, R"("n": 1000)", "n"},
           {chat, R"("tool_choice": "required")", "tool_choice"},
           {chat, R"("cache_salt": 1)", "cache_salt"},
           {chat, R"("tools": [7])", "tools[0]"},
           {chat, R"("adapters": "/some/folder")", "adapters"},
           {chat, R"("guided_regex": "a+")", "guided_regex"},
           {chat, R"("modalities": ["audio"])", "modalities"},
           {chat, R"("model": "../other")", "model"},
           {chat, R"("temperature": "hot")", "temperature"},
           {chat, R"("top_p": 1.5)", "top_p"},
           {chat, R"("max_tokens": 2.5)", "max_tokens"},
           {chat, R"("seed": 1e30)", "seed"},
           {chat, R"("top_logprobs": 3)", "top_logprobs"},
           {chat, R"("logit_bias": {"x": 1})", "logit_bias"},
           {chat, R"("stop": [1])", "stop"},
           {chat, R"("messages": [])", "messages"},
           {text, R"("suffix": "x")", "suffix"},
           {text, R"("best_of": 3)", "best_of"},
           {text, R"("prompt": ["a", 1])", "prompt"},
           {responses, R"("previous_response_id": "resp_1")", "previous_response_id"},
           {responses, R"("background": true)", "background"},
           {responses, R"("input": [{"id": "msg_1"}])", "input[0].type"},

           {responses, R"("tool_choice": {"type": "web_search"})", "tool_choice.type"},
           {messages, R"("messages": [{"role": "user", "content": [{"type": "tool_use"}]}])",
            "messages[0].content[0].type"},
           {messages, R"("mcp_servers": [{}])", "mcp_servers"},
           {messages, R"("tool_choice": {"type": "tool"})", "tool_choice.name"}}) {
    try {
      prepare_call(read_with(*protocol, fields), served(), 1000);
      ADD_FAILURE() << "accepted " << fields;
    } catch (const ApiError& error) {
      EXPECT_EQ(error.param, param);
      EXPECT_THAT(error.what(), HasSubstr(param));
    }
  }
}

TEST(Protocols, TakeNullsAndListWhatTheyIgnore) {
  const ApiCall call = read_with(
      kChatProtocol,
      R"("model": "any/name", "n": 1, "audio": null, "seed": -1, "response_format": {"type": "text"}, "tools": [],
         "stop": "end", "top_k": -1, "max_tokens": -1, "max_completion_tokens": 7.0, "logit_bias": {"65": -100},
         "keep_alive": "5m", "store": true, "repeat_penalty": 1.5, "think": false)");
  EXPECT_THAT(call.ignored, ElementsAre("the field 'keep_alive'"));
  EXPECT_EQ(std::get<Chat>(call.input).effort, Effort::kNone);
  const Request& request = call.settings;
  EXPECT_THAT(request.stop_strings, ElementsAre("end"));
  EXPECT_EQ(request.max_tokens, 7);
  EXPECT_EQ(request.sampling.top_k, 0);
  EXPECT_EQ(request.sampling.repetition_penalty, 1.5);
  EXPECT_EQ(request.sampling.seed, UINT64_MAX);
  EXPECT_THAT(request.sampling.logit_bias, ElementsAre(std::pair{65, -100.0F}));
}

// Every part of a body that uses most of its protocol is replaced, in turn, by a value of some other kind.
TEST(Protocols, AnyValueInAnyPlaceIsTakenOrRefusedAsBadInput) {
  const Json values = parse_json(R"([true, -1, 1e308, 18446744073709551615, "", "none", [], {}, null, [null], [[1]],
                                     {"1": []}])",
                                 "test");
  std::mt19937 random(1);
  int refused = 0, taken = 0;
  for (const auto& [protocol, text] : std::vector<std::pair<const Protocol*, const char*>>{
           {&kChatProtocol, R"({"messages": [{"role": "assistant", "reasoning": "a", "tool_calls": [{"function":
              {"name": "f", "arguments": "{"}}]}, {"role": "system", "content": [{"text": "b"}]}], "stop": ["a"], "n": 2,
              "tools": [{"function": {"name": "f", "strict": true}}], "chat_template_kwargs": {"a": 1}, "seed": 1,
              "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "none", "tools": []}}})"},
           {&kCompletionsProtocol, R"({"prompt": [[1], "a"], "echo": true, "logprobs": 1, "logit_bias": {"1": 1}})"},
           {&kResponsesProtocol, R"({"instructions": "a", "input": [{"role": "user", "content": [{"text": "a"}]},
              {"type": "reasoning", "summary": [{"text": "b"}]}, {"type": "function_call", "call_id": "1", "name": "f"},
              {"type": "function_call_output", "call_id": "1", "output": "c"}], "tool_choice": "none", "include": ["a"],
              "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f", "format": {}}]}]})"},
           {&kMessagesProtocol, R"({"system": [{"text": "a"}], "messages": [{"role": "assistant", "content": [{"type":
              "thinking"}, {"type": "tool_use", "id": "1", "name": "f", "input": {}}]}, {"role": "user", "content": [{"type":
              "tool_result", "tool_use_id": "1", "content": [{"text": "c"}]}]}], "tools": [{"name": "f"}],
              "tool_choice": {"type": "none"}, "thinking": {"budget_tokens": 1}})"}}) {
    const Json whole = parse_json(text, "test"), leaves = whole.flatten();
    prepare_call(read_api_call(*protocol, text, served()), served(), 1000);
    for (const auto& leaf : leaves.items()) {
      for (Json::json_pointer place(leaf.key()); !place.empty(); place.pop_back()) {
        for (int trial = 0; trial < 4; ++trial) {
          Json body = whole;
          body[place] = values[random() % values.size()];
          try {
            prepare_call(read_api_call(*protocol, dump_json(body), served()), served(), 1000);
            ++taken;
          } catch (const std::exception& error) {
            EXPECT_EQ(current_api_error().status, 400) << dump_json(body) << error.what();
            ++refused;
          }
        }
      }
    }
  }
  EXPECT_GT(refused, 200);
  EXPECT_GT(taken, 50);
}

struct RecordingExchange : Exchange {
  void add_header(std::string, std::string) override {}
  void respond(HttpResponse response) override { sent.push_back(std::move(response.body)); }
  void send_event(std::string_view, std::string data) override { sent.push_back(std::move(data)); }
  void on_silence(std::function<void()> action) override { silence = std::move(action); }
  int ended_with() const override { return 0; }

  std::vector<std::string> sent;
  std::function<void()> silence;
};

// What a client is sent for a model that writes `pieces`, one a token, after a long prefill. No `finish` is a failure.
std::vector<std::string> respond_with(std::string_view fields, const std::vector<std::string>& pieces,
                                      std::optional<Finish> finish, const Protocol& protocol = kChatProtocol) {
  ApiCall call = read_with(protocol, fields);
  const auto tools = std::make_shared<const Json>(parse_json(R"([{"function": {"name": "f"}}])", "test"));
  const auto exchange = std::make_shared<RecordingExchange>();
  RequestLog log({LogLevel::kCritical});
  const auto stream = make_reply_stream(
      {ReplyFormat{testing::syntax_of("Qwen3"), true, true}, tools, !std::get<Chat>(call.input).parallel_calls},
      std::move(call.writer), std::make_shared<LoggedExchange>(HttpRequest(), exchange, log));
  stream->on_accepted({.prompts = {{1}}});
  exchange->silence();
  Event event{.token = 'a'};
  for (const std::string& piece : pieces) {
    event.text = piece;
    if (++event.usage.generated_tokens == std::ssize(pieces)) event.finish = finish;
    if (!stream->on_event(0, {}, event)) break;
  }
  finish ? stream->on_finished() : stream->on_failure({500, "broken"});
  return exchange->sent;
}

std::string event_types(const std::vector<std::string>& sent) {
  std::string types;
  for (const std::string& event : sent) types += parse_json(event, "event").at("type").get<std::string>() + " ";
  return types;
}

constexpr const char* kWholeCall = "<tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>";

TEST(OpenAiResponse, AStreamHasTextAsItIsMadeThenTheReasonThenUsageThenDone) {
  const auto sent = respond_with(R"("stream": true, "stream_options": {"include_usage": true})",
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
  const auto sent = respond_with("", {"</think>", "<tool_call>\n{\"name\": \"f\", \"argu"}, Finish::kLength);
  Json choice = parse_json(sent.at(0), "body")["choices"][0];
  EXPECT_EQ(choice["finish_reason"], "length");
  EXPECT_FALSE(choice["message"].contains("tool_calls"));
}

TEST(OpenAiResponse, WithoutParallelCallsTheFirstEndsTheTurn) {
  const auto sent =
      respond_with(R"("parallel_tool_calls": false)", {"</think>", kWholeCall, kWholeCall, "x"}, Finish::kLength);
  Json choice = parse_json(sent.at(0), "body")["choices"][0];
  EXPECT_EQ(choice["finish_reason"], "tool_calls");
  EXPECT_EQ(choice["message"]["tool_calls"].size(), 1);
  EXPECT_TRUE(choice["message"]["content"].is_null());
}

TEST(MessagesResponse, AStreamPingsAndThenHasOneBlockAtATime) {
  EXPECT_EQ(
      event_types(respond_with(R"("stream": true)", {"hm", "</think>", kWholeCall}, Finish::kStop, kMessagesProtocol)),
      "message_start ping content_block_start content_block_delta content_block_delta content_block_stop "
      "content_block_start content_block_delta content_block_stop message_delta message_stop ");
  EXPECT_EQ(event_types(respond_with(R"("stream": true)", {}, {}, kMessagesProtocol)), "message_start ping error ");
}

TEST(ResponsesResponse, AStreamIsNumberedAndSaysHowItEnded) {
  for (const auto& [finish, last] : std::vector<std::pair<std::optional<Finish>, std::string>>{
           {Finish::kStop, "completed"}, {Finish::kLength, "incomplete"}, {std::nullopt, "failed"}}) {
    const auto sent = respond_with(R"("stream": true)", {"hm", "</think>", "one"}, finish, kResponsesProtocol);
    EXPECT_THAT(event_types(sent), ::testing::StartsWith("response.created response.in_progress response.in_progress"));
    EXPECT_THAT(event_types(sent), ::testing::EndsWith("response." + last + " "));
    for (size_t i = 0; i < sent.size(); ++i) EXPECT_EQ(parse_json(sent[i], "event")["sequence_number"], i);
  }
}

}  // namespace
}  // namespace bitsmith
