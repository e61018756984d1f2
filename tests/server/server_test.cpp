#include <gmock/gmock.h>

#include <csignal>
#include <nlohmann/json.hpp>
#include <optional>

#include "server/loopback.h"
#include "support/errors.h"
#include "support/served_model.h"

namespace bitsmith {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using testing::LoopbackClient;
using testing::random_digits;
using testing::ReceivedResponse;
using testing::RunningServer;

constexpr std::string_view kCompletions = "/v1/completions";

std::string completion_body(std::string_view prompt, int max_tokens, bool stream = false) {
  return fmt::format(R"({{"prompt": "{}", "max_tokens": {}, "stream": {}, "ignore_eos": true, "logprobs": 0}})", prompt,
                     max_tokens, stream);
}

// The log-probability of each token, streamed or not.
std::vector<double> logprobs_of(const ReceivedResponse& response) {
  std::vector<std::string> bodies = response.events();
  if (bodies.empty()) bodies = {response.body};
  std::vector<double> values;
  for (const std::string& body : bodies) {
    if (body == "[DONE]") continue;
    Json json = parse_json(body, "response");
    for (const Json& value : json["choices"][0]["logprobs"]["token_logprobs"]) values.push_back(value.get<double>());
  }
  return values;
}

void expect_api_error(const ReceivedResponse& response, int status, const std::string& part) {
  ASSERT_EQ(response.status, status) << response.body;
  EXPECT_THAT(parse_json(response.body, "response").at("error").at("message").get<std::string>(), HasSubstr(part));
}

// Prompts run a token at a time, so a long request lasts until the test ends it.
ServerOptions slow_single_slot() {
  return {.engine = {.batch = {.max_running = 1, .chunk_alone = 1}}, .max_waiting = 1};
}

TEST(Server, ConcurrentClientsGetWhatTheyGetAloneAmongBadOnes) {
  const auto body = [](int client, bool stream) {
    return completion_body(random_digits(35, 0) + random_digits(1 + 7 * client, client), 3 + client, stream);
  };
  std::vector<std::vector<double>> alone;
  {
    RunningServer fresh;
    for (int client = 0; client < 8; ++client)
      alone.push_back(logprobs_of(fresh.call(kCompletions, body(client, false))));
  }
  RunningServer server({.engine = {.cache_bytes = 1'000'000, .batch = {.max_running = 5, .chunk_shared = 16}}});
  std::vector<std::thread> clients;
  for (int client = 0; client < 8; ++client) {
    ASSERT_EQ(alone[client].size(), 3 + client);
    clients.emplace_back([&, client] {
      LoopbackClient connection(server.port());
      for (const bool stream : {true, false}) {
        LoopbackClient(server.port()).send(LoopbackClient::format(kCompletions, completion_body("gone", 4000, stream)));
        EXPECT_EQ(logprobs_of(connection.call(kCompletions, body(client, stream))), alone[client]);
        EXPECT_EQ(connection.call(kCompletions, "{broken").status, 400);
        EXPECT_EQ(connection.call("/metrics").status, 200);
      }
    });
  }
  for (std::thread& client : clients) client.join();
  EXPECT_TRUE(server.wait_for("requests_running", 0));
  EXPECT_GT(server.metric("cached_tokens_total"), 0);
  EXPECT_LE(server.metric("prefix_cache_bytes"), 1'000'000);
}

TEST(Server, AClientThatLeavesFreesItsPlace) {
  RunningServer server(slow_single_slot());
  int64_t cancelled = 0;
  for (const bool stream : {false, true}) {
    for (const size_t prompt_length : {4000, 1}) {  // during prefill, and during decoding
      {
        LoopbackClient client(server.port());
        client.send(
            LoopbackClient::format(kCompletions, completion_body(random_digits(prompt_length, 1), 4000, stream)));
        ASSERT_TRUE(server.wait_for("requests_running", 1));
      }
      ASSERT_TRUE(server.wait_for("requests_cancelled_total", ++cancelled));
      EXPECT_EQ(server.metric("requests_running"), 0);
    }
  }
  EXPECT_EQ(server.metric("prompt_tokens_total"), 2);  // neither long prompt got to its end
  EXPECT_EQ(server.call(kCompletions, completion_body("next", 1)).status, 200);
}

TEST(Server, AFullQueueAnswers503) {
  RunningServer server(slow_single_slot());
  std::optional<LoopbackClient> running(server.port());
  running->send(LoopbackClient::format(kCompletions, completion_body("a", 4000)));
  ASSERT_TRUE(server.wait_for("requests_running", 1));
  LoopbackClient waiting(server.port());
  waiting.send(LoopbackClient::format(kCompletions, completion_body("b", 1)));
  ASSERT_TRUE(server.wait_for("requests_waiting", 1));
  expect_api_error(server.call(kCompletions, completion_body("c", 1, true)), 503, "queue");
  running.reset();
  EXPECT_EQ(waiting.receive().status, 200);
}

TEST(Server, APromptPastTheContextIsRefusedBeforeAnyStream) {
  RunningServer server({.engine = {.context = 20}});
  const ReceivedResponse response = server.call(kCompletions, completion_body(random_digits(33, 1), 1, true));
  expect_api_error(response, 400, "33 tokens");
  EXPECT_THAT(response.body, AllOf(HasSubstr("20 tokens"), HasSubstr("context_length_exceeded")));
  EXPECT_THAT(server.call(kCompletions, R"({"prompt": "123", "ignore_eos": true})").body,
              HasSubstr(R"("completion_tokens":17)"));
}

TEST(Server, AHugePromptIsRefusedFromItsStart) {
  RunningServer server;
  const std::string text = random_digits(300'000, 1);
  const std::string chat = fmt::format(R"({{"messages": [{{"role": "user", "content": "{}"}}]}})", text);
  expect_api_error(server.call(kCompletions, completion_body(text, 1)), 400, "about 300000 tokens");
  expect_api_error(server.call("/v1/chat/completions", chat), 400, "has about ");
  expect_api_error(server.call("/v1/messages", chat), 400, "prompt is too long: ");
}

TEST(Server, ManyAnswersTakeOnePlaceInTheQueueAndEqualLoneOnes) {
  RunningServer server({.engine = {.cache_bytes = 1'000'000, .batch = {.max_running = 2}}, .max_waiting = 0});
  const auto choices = [&](const Json& prompt, int count, int seed) {
    const Json body = {{"prompt", prompt}, {"n", count},      {"seed", seed},
                       {"temperature", 1}, {"max_tokens", 3}, {"logprobs", 0}};
    return parse_json(server.call(kCompletions, dump_json(body)).body, "response").at("choices");
  };
  const Json prompts = Json::array({"1234", Json::array({7, 8})}), together = choices(prompts, 3, 10);
  ASSERT_EQ(together.size(), 6);
  EXPECT_NE(together[0]["logprobs"], together[1]["logprobs"]);
  for (int index = 0; index < 6; ++index) {
    EXPECT_EQ(together[index]["index"], index);
    EXPECT_EQ(together[index]["logprobs"], choices(prompts[index / 3], 1, 10 + index % 3)[0]["logprobs"]);
  }
  EXPECT_EQ(server.metric("requests_waiting"), 0);
}

TEST(Server, AWaitingStreamIsKeptAlive) {
  ServerOptions options = slow_single_slot();
  options.http.keep_alive_seconds = 0.002;
  RunningServer server(options);
  std::optional<LoopbackClient> running(server.port());
  running->send(LoopbackClient::format(kCompletions, completion_body("a", 4000)));
  ASSERT_TRUE(server.wait_for("requests_running", 1));
  LoopbackClient waiting(server.port());
  waiting.send(LoopbackClient::format(
      "/v1/messages", R"({"messages": [{"role": "user", "content": "a"}], "stream": true, "max_tokens": 1})"));
  // Each answer shows that the network thread has run since the last pause.
  for (int pause = 0; pause < 4; ++pause) {
    ASSERT_TRUE(server.wait_for("requests_waiting", 1));
    std::this_thread::sleep_for(std::chrono::milliseconds(3));
  }
  running.reset();
  const std::string stream = waiting.receive().body;
  EXPECT_THAT(stream.substr(0, stream.find("message_delta")),
              AllOf(HasSubstr(": keep-alive"), HasSubstr("event: ping")));
}

TEST(Server, LogsEachRequestOnceAndNothingOfItsPrompt) {
  std::vector<std::string> lines;
  {
    ServerOptions options = slow_single_slot();
    options.http.max_body_bytes = 1000;
    options.log.write = [&](std::string_view line) { lines.emplace_back(line); };
    RunningServer server(options);
    for (int i = 0; i < 2; ++i)
      server.call(kCompletions, R"({"prompt": "secret", "max_tokens": 2, "ignore_eos": true, "odd\n": 1})");
    server.call(kCompletions, R"({"prompt": "secret)");
    server.call(kCompletions, R"({"prompt": "secret", "top_p": 7})");
    server.call("/v1/messages?secret", std::string(1001, ' '));
    {
      LoopbackClient leaving(server.port());
      leaving.send(LoopbackClient::format(kCompletions, completion_body("secret", 4000)));
      ASSERT_TRUE(server.wait_for("requests_running", 1));
    }
    ASSERT_TRUE(server.wait_for("requests_cancelled_total", 1));
  }
  const auto answered =
      ::testing::ContainsRegex("^POST /v1/completions 200 in .* prompt tokens .* 2 generated at .*limit");
  EXPECT_THAT(lines,
              ::testing::ElementsAre("ignoring the field 'odd\\x0a'", answered, answered, HasSubstr("not valid JSON"),
                                     HasSubstr("'top_p' is 7"), HasSubstr("/v1/messages 413"), HasSubstr(" 499 ")));
  EXPECT_THAT(lines, ::testing::Each(::testing::Not(HasSubstr("secret"))));
}

TEST(Server, StatesItsLimits) {
  RunningServer server({.http = {.max_body_bytes = 1000}});
  expect_api_error(server.call(kCompletions, std::string(1001, ' ')), 413, "1000 bytes");
  expect_api_error(server.call(kCompletions, std::string(3'000'000, ' ')), 413, "1000 bytes");
  expect_api_error(server.call(kCompletions, std::string(1000, '[')), 400, "nested");
  expect_api_error(server.call("/health", "", "X: " + std::string(20'000, 'x') + "\r\n"), 431, "headers");
  expect_api_error(server.call("/v2/other"), 404, "/v1/models");
  expect_api_error(server.call(kCompletions), 405, "POST");
  LoopbackClient chunked(server.port()), garbled(server.port());
  chunked.send("POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n800\r\n" + std::string(2048, ' '));
  expect_api_error(chunked.receive(), 413, "1000 bytes");
  garbled.send("this is not HTTP\r\n\r\n");
  expect_api_error(garbled.receive(), 400, "HTTP");
}

TEST(Server, BoundsConnectionsInNumberAndIdleTime) {
  RunningServer few({.http = {.max_connections = 1}});
  LoopbackClient first(few.port());
  EXPECT_EQ(first.call("/health").status, 200);
  expect_api_error(few.call("/health"), 503, "1 connections");

  RunningServer impatient({.http = {.idle_seconds = 0.3}});
  LoopbackClient silent(impatient.port()), slow(impatient.port());
  slow.send("POST /v1/completions HTTP/1.1\r\nContent-Length: 10\r\n\r\n{");
  expect_api_error(slow.receive(), 408, "0.3 seconds");
  EXPECT_EQ(silent.receive().status, 0);
}

TEST(Server, SpeaksContinueAndPipelining) {
  RunningServer server;
  LoopbackClient client(server.port());
  const std::string body = completion_body("a", 2),
                    request = LoopbackClient::format(kCompletions, body, "Expect: 100-continue\r\n");
  client.send(request.substr(0, request.size() - body.size()));
  EXPECT_EQ(client.receive().status, 100);
  client.send(body + LoopbackClient::format("/v1/models", ""));
  EXPECT_EQ(logprobs_of(client.receive()).size(), 2);
  EXPECT_THAT(client.receive().body, HasSubstr(R"("id":"tiny")"));
}

TEST(Server, ChecksTheKeyAndTheOrigin) {
  RunningServer server({.api_key = "sesame", .allowed_origins = {"https://app.example"}});
  EXPECT_EQ(server.call("/health").status, 200);
  for (const char* header : {"", "Authorization: Bearer sesam\r\n", "Authorization: sesame\r\n"}) {
    expect_api_error(server.call("/metrics", "", header), 401, "API key");
    expect_api_error(server.call(kCompletions, completion_body("a", 1), header), 401, "API key");
  }
  EXPECT_EQ(server.call("/v1/models", "", "authorization: bearer sesame\r\n").status, 200);
  EXPECT_EQ(server.call("/v1/models", "", "X-Api-Key: sesame\r\n").status, 200);
  EXPECT_THAT(server.call("/v1/messages", "{}", "X-Api-Key: sesam\r\n").body, HasSubstr("authentication_error"));
  for (const std::string origin : {"https://app.example", "http://localhost:3000", "http://[::1]"}) {
    EXPECT_THAT(server.call("/health", "", "Origin: " + origin + "\r\n").head, HasSubstr("Allow-Origin: " + origin));
  }
  for (const std::string origin : {"https://other.example", "http://localhost.example", "null"}) {
    expect_api_error(server.call("/health", "", "Origin: " + origin + "\r\n"), 403, "--allowed-origins");
  }
}

TEST(Server, OnLoopbackItAnswersOnlyToItsOwnNames) {
  RunningServer server({.allowed_hosts = {"Studio.example"}});
  const auto get = [&](std::string_view host) {
    LoopbackClient client(server.port());
    client.send(fmt::format("GET /v1/models HTTP/1.1\r\nHost: {}\r\n\r\n", host));
    return client.receive();
  };
  for (const char* host :
       {"LOCALHOST:80", "127.0.0.1", "[::1]:8080", "host.docker.internal:1", "studio.example:8080"}) {
    EXPECT_EQ(get(host).status, 200) << host;
  }
  for (const char* host : {"site.example:8080", "127.0.0.1.site.example", "localhost.example", "notlocalhost"}) {
    expect_api_error(get(host), 403, "--allowed-hosts");
  }
}

TEST(Server, NothingIsCachedAcrossOriginsOrSalts) {
  RunningServer server({.engine = {.cache_bytes = 100'000'000}});
  const auto cached = [&](std::string_view salt, std::string_view header) {
    const std::string body = dump_json({{"prompt", random_digits(100, 1)}, {"max_tokens", 1}, {"cache_salt", salt}});
    return parse_json(server.call(kCompletions, body, header).body,
                      "")["usage"]["prompt_tokens_details"]["cached_tokens"];
  };
  for (const int expected : {0, 99}) {
    EXPECT_EQ(cached("", ""), expected);
    EXPECT_EQ(cached("one", ""), expected);
    EXPECT_EQ(cached("", "Origin: http://localhost:1\r\n"), expected);
  }
}

TEST(Server, SigtermTellsTheClientsThatAreLeft) {
  ServerOptions options = slow_single_slot();
  options.http.grace_seconds = 0;
  options.http.stop_on_signal = true;
  RunningServer server(options);
  LoopbackClient idle(server.port()), streaming(server.port()), waiting(server.port());
  streaming.send(LoopbackClient::format(kCompletions, completion_body("a", 4000, true)));
  ASSERT_TRUE(server.wait_for("requests_running", 1));
  waiting.send(LoopbackClient::format(kCompletions, completion_body("b", 1)));
  ASSERT_TRUE(server.wait_for("requests_waiting", 1));
  ASSERT_EQ(std::raise(SIGTERM), 0);
  // Clients raise an exception for an event that has this member.
  EXPECT_THAT(streaming.receive().events(),
              ::testing::Contains(AllOf(HasSubstr(R"({"error":)"), HasSubstr("shutting down"))));
  expect_api_error(waiting.receive(), 503, "shutting down");
  EXPECT_EQ(idle.receive().status, 0);
}

TEST(Server, APortInUseIsAnError) {
  RunningServer server;
  EXPECT_THAT(testing::error_of([&] { const HttpServer second({.port = server.port()}, {}); }), HasSubstr("--port"));
}

}  // namespace
}  // namespace bitsmith
