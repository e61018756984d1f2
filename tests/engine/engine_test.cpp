#include <gmock/gmock.h>

#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "engine/benchmark.h"
#include "engine/generate.h"
#include "engine/memory_budget.h"
#include "engine/prefix_cache.h"
#include "grammar/grammar.h"
#include "support/errors.h"
#include "support/generate_all.h"
#include "support/served_model.h"

namespace bitsmith {
namespace {

using ::testing::AllOf;
using testing::error_of;
using ::testing::HasSubstr;
using testing::random_digits;
using testing::tiny_hybrid_model;
using testing::TinyLanguageModel;

constexpr int64_t kRoomyCache = 100'000'000;

// Each token with its log-probability, which shows a difference in the last bit that the token alone would hide.
using Trace = std::vector<std::pair<Token, float>>;

Request request_for(std::string_view text, int64_t max_tokens = 6) {
  return {.prompt = {text.begin(), text.end()}, .max_tokens = max_tokens, .ignore_end = true, .top_logprobs = 0};
}

Trace trace_of(Engine& engine, Request request, int64_t* cached_tokens = nullptr) {
  Trace trace;
  const Completion completion = generate(engine, std::move(request), [&](const Event& event) {
    trace.emplace_back(event.token, event.logprob);
    return true;
  });
  if (cached_tokens != nullptr) *cached_tokens = completion.usage.cached_tokens;
  return trace;
}

// Runs them together. A request that fails has its error's message in `errors`.
std::vector<Trace> traces_of(Engine& engine, const std::vector<Request>& requests,
                             std::map<size_t, std::string>* errors = nullptr,
                             const std::function<void()>& after_step = {}) {
  std::map<RequestId, size_t> places;
  for (size_t place = 0; place < requests.size(); ++place) places[engine.add(requests[place])] = place;
  std::vector<Trace> traces(requests.size());
  while (!engine.idle()) {
    for (const Event& event : engine.step()) {
      if (event.error && errors != nullptr)
        (*errors)[places[event.id]] = error_of([&] { std::rethrow_exception(event.error); });
      traces[places[event.id]].emplace_back(event.token, event.logprob);
    }
    if (after_step) after_step();
  }
  return traces;
}

class EngineEquality : public ::testing::TestWithParam<std::pair<const char*, Activations>> {
 protected:
  Engine make_engine(EngineOptions options) const {
    options.activations = GetParam().second;
    return tiny_.engine(options);
  }
  Trace fresh(const Request& request) const {
    Engine engine = make_engine({});
    return trace_of(engine, request);
  }

  TinyLanguageModel tiny_{GetParam().first};
};

TEST_P(EngineEquality, EachOfEightRequestsGetsWhatItGetsAlone) {
  Engine engine = make_engine({.batch = {.max_running = 6, .chunk_alone = 37, .chunk_shared = 23}});
  std::map<RequestId, Request> requests;
  std::map<RequestId, Trace> traces;
  int64_t widest = 0;
  const Json schema = {{"items", {{"type", "boolean"}}}, {"minItems", 9}};
  const auto grammar = GrammarCompiler(tiny_.tokenizer).compile({.schema = &schema});
  for (unsigned step = 0; step < 8 || !engine.idle(); ++step) {
    if (step < 8) {
      Request request = request_for(random_digits(1 + step * 29 % 80, step), 14 - step * 5 % 11);
      if (step % 4 == 3) request.sampling = {.temperature = 1, .top_p = 0.9, .seed = step};
      if (step % 3 == 0) {
        request.grammar = grammar;
        request.ignore_end = false;
      }
      requests[engine.add(request)] = request;
    }
    const auto events = engine.step();
    for (const Event& event : events) traces[event.id].emplace_back(event.token, event.logprob);
    widest = std::max<int64_t>(widest, std::ssize(events));
  }
  EXPECT_GE(widest, 3);
  for (const auto& [id, request] : requests) {
    EXPECT_EQ(traces[id], fresh(request)) << id;
    EXPECT_EQ(traces[id][0].first == '[', request.grammar != nullptr) << id;
  }
}

TEST_P(EngineEquality, ACachedPrefixGivesWhatAFreshEngineGives) {
  Engine engine = make_engine({.cache_bytes = kRoomyCache});
  const std::string start = random_digits(70, 1);
  // Keys and values are cut back. With recurrent state, the second prompt shows where the two part and the third
  // resumes there. The last two repeat and extend the first.
  const bool cuts = state_cuts_back(tiny_.model.config());
  EXPECT_EQ(cuts, GetParam().first == std::string("llama"));
  for (const auto& [ending, expected_cached] :
       {std::pair{"BBBBB", 0}, {"CCC", cuts ? 70 : 0}, {"DDDD", 70}, {"BBBBB", 74}, {"BBBBBEE", cuts ? 75 : 74}}) {
    const Request request = request_for(start + ending);
    int64_t cached = -1;
    EXPECT_EQ(trace_of(engine, request, &cached), fresh(request)) << ending;
    EXPECT_EQ(cached, expected_cached) << ending;
  }
}

TEST_P(EngineEquality, AMarkedPrefixServesTheSecondRequest) {
  Engine engine = make_engine({.cache_bytes = kRoomyCache});
  for (const auto& [ending, expected_cached] : {std::pair{"BBBBB", 0}, {"CCC", 40}}) {
    Request request = request_for(random_digits(40, 1) + ending);
    request.shared_prefixes = {40};
    int64_t cached = -1;
    EXPECT_EQ(trace_of(engine, request, &cached), fresh(request));
    EXPECT_EQ(cached, expected_cached);
  }
}

TEST_P(EngineEquality, PromptLogprobsAreThoseOfTheAnswersFirstToken) {
  Engine engine = make_engine({.cache_bytes = kRoomyCache, .batch = {.chunk_alone = 11}});
  const std::string text = random_digits(25, 1);
  std::vector<PromptLogprob> scores;
  for (const int max_tokens : {1, 0}) {
    Request request = request_for(text, max_tokens);
    request.prompt_logprobs = true;
    request.top_logprobs = 2;
    generate(engine, request, [&](const Event& event) { return !(scores = event.prompt_logprobs).empty(); });
    ASSERT_EQ(scores.size(), 24);
  }
  for (const int length : {1, 9, 11, 12, 24}) {
    Request start = request_for(text.substr(0, length), 1);
    start.all_logprobs = true;
    generate(engine, start, [&](const Event& event) {
      EXPECT_EQ(scores[length - 1].logprob, event.all_logprobs[text[length]]) << length;
      EXPECT_EQ(scores[length - 1].top_logprobs.at(0).token, event.token) << length;
      return true;
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Families, EngineEquality,
                         ::testing::Values(std::pair{"qwen3_5_moe", Activations::kInt8},
                                           std::pair{"qwen3_5_moe", Activations::kFloat},
                                           std::pair{"llama", Activations::kInt8}));

TEST(Engine, ATurnIsReusedEvenIfTheTemplateDropsItsThinkBlock) {
  const TinyLanguageModel& tiny = tiny_hybrid_model();
  const ChatTemplate chat_template(
      "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
      "{% if add_generation_prompt %}assistant:<think>{% endif %}",
      "template");
  Engine engine = tiny.engine({.cache_bytes = kRoomyCache}), fresh = tiny.engine();
  std::vector<ChatMessage> messages;
  for (const char* reused : {"", "user:hello;", "user:hello;assistant:yes;user:hello;"}) {
    messages.push_back({"user", "hello"});
    Request request = make_chat_request(tiny.tokenizer, chat_template, messages).request;
    request.max_tokens = 3;
    request.top_logprobs = 0;
    int64_t cached = -1;
    EXPECT_EQ(trace_of(engine, request, &cached), trace_of(fresh, request));
    EXPECT_EQ(cached, std::ssize(tiny.tokenizer.encode(reused)));
    messages.push_back({"assistant", "yes"});
  }
}

TEST(Engine, RecurrentStateIsSavedAtIntervalsAndForRequestsThatArriveTogether) {
  const std::string start = random_digits(1100, 1);
  Engine engine = tiny_hybrid_model().engine({.cache_bytes = kRoomyCache});
  const auto together =
      testing::generate_all(engine, {request_for(start + "A", 1), request_for(start.substr(0, 300) + "B", 1)});
  EXPECT_EQ(together[1].usage.cached_tokens, 300);
  EXPECT_EQ(generate(engine, request_for(start.substr(0, 1030) + "C", 1)).usage.cached_tokens, 1024);
}

TEST(Engine, AWindowIsCutBackOnlyWhileItHoldsTheStart) {
  const TinyLanguageModel tiny("gemma3_text");
  Engine engine = tiny.engine({.cache_bytes = kRoomyCache}), fresh = tiny.engine();
  for (const auto& [length, expected_cached] : {std::pair{40, 20}, {200, 0}}) {
    const std::string text = static_cast<char>(length / 2) + random_digits(length, 1);
    trace_of(engine, request_for(text));
    const Request request = request_for(text.substr(0, 20) + "other");
    int64_t cached = -1;
    EXPECT_EQ(trace_of(engine, request, &cached), trace_of(fresh, request));
    EXPECT_EQ(cached, expected_cached);
  }
}

TEST(Engine, RequestsWaitForMemoryAndTheCacheGivesWay) {
  const TinyLanguageModel tiny("llama");
  EngineOptions options{
      .cache_bytes = kRoomyCache, .batch = {.chunk_alone = 32, .chunk_shared = 32}, .memory_bytes = kRoomyCache};
  const MemoryBudget roomy(tiny.model, *tiny.backend, options);
  const int64_t state_bytes = roomy.bytes_for(192);
  options.memory_bytes += state_bytes - roomy.state_bytes;
  Engine engine = tiny.engine(options), fresh = tiny.engine();
  EXPECT_EQ(engine.context(), 192);

  std::vector<Request> requests;
  for (const int length : {100, 5, 5, 150, 60})
    requests.push_back(request_for(random_digits(length, length + requests.size())));
  int64_t most_running = 0;
  const std::vector<Trace> traces = traces_of(engine, requests, nullptr, [&] {
    most_running = std::max(most_running, engine.load().running);
    EXPECT_LE(engine.load().reserved_bytes, state_bytes);
    EXPECT_LE(engine.load().cache_bytes, state_bytes);
  });
  EXPECT_EQ(most_running, 2);
  EXPECT_EQ(traces, traces_of(fresh, requests));
}

TEST(Engine, AnAnswerThatOutgrowsMemoryIsComputedAgainToTheSameBits) {
  const TinyLanguageModel& tiny = tiny_hybrid_model();
  EngineOptions options{
      .batch = {.chunk_alone = 32, .chunk_shared = 32}, .memory_bytes = kRoomyCache, .reserved_answer_tokens = 4};
  const MemoryBudget roomy(tiny.model, *tiny.backend, options);
  options.memory_bytes += 2 * roomy.bytes_for(64) - roomy.state_bytes;
  Engine engine = tiny.engine(options), fresh = tiny.engine();
  std::vector<Request> requests = {request_for(random_digits(50, 1), 20), request_for(random_digits(52, 2), 20)};
  requests[1].sampling = {.temperature = 1, .seed = 1};
  EXPECT_EQ(traces_of(engine, requests), traces_of(fresh, requests));
  EXPECT_GE(engine.load().restarts, 1);
}

TEST(Engine, ARequestsFailureIsItsOwn) {
  Engine engine = tiny_hybrid_model().engine();
  Request damaged = request_for("abc"), greedy = request_for("abcd");
  damaged.process_logits = [](auto tokens, auto logits) { std::ranges::fill(logits, tokens.size() > 4 ? NAN : 0); };
  greedy.process_logits = [](auto, auto) { throw std::bad_alloc(); };
  std::map<size_t, std::string> errors;
  const std::vector<Trace> traces = traces_of(engine, {damaged, request_for("x"), greedy}, &errors);
  EXPECT_THAT(errors,
              ::testing::ElementsAre(::testing::Pair(0, HasSubstr("NaN")), ::testing::Pair(2, HasSubstr("memory"))));
  EXPECT_EQ(traces[1], trace_of(engine, request_for("x")));
}

// A mask of these options tries each digit of the long token against all of them.
std::shared_ptr<const Grammar> slow_grammar(const TinyLanguageModel& tiny, int digits) {
  Json words = read_json(tiny.folder / "tokenizer.json"), schema;
  Json& vocabulary = words["model"]["vocab"];
  words["model"]["merges"] = Json::array();
  for (const Json all = vocabulary; const auto& [name, token] : all.items()) {
    if (token > 258) vocabulary.erase(name);
  }
  for (int token = 259; token < 500; ++token) vocabulary[random_digits(digits, token)] = token;
  for (int option = 0; option < 30; ++option) {
    schema["anyOf"].push_back({{"type", "string"}, {"pattern", fmt::format("^[0-9]*{}x$", option)}});
  }
  return GrammarCompiler(Tokenizer::parse(dump_json(words), "test")).compile({.schema = &schema});
}

TEST(Engine, ARequestWaitsForItsGrammarAlone) {
  Engine engine = tiny_hybrid_model().engine({.drafting = {Draft::kLookup}});
  Request slow = request_for("\"12121212", 5);
  slow.grammar = slow_grammar(tiny_hybrid_model(), 200);
  slow.ignore_end = false;
  const RequestId slow_id = engine.add(slow), plain_id = engine.add(request_for("x", 3000));
  Trace beside;
  int steps_alone = 0;
  while (beside.size() < 5) {
    const auto events = engine.step();
    for (const Event& event : events) {
      if (event.id == slow_id) beside.emplace_back(event.token, event.logprob);
    }
    steps_alone += !events.empty() && std::ranges::count(events, slow_id, &Event::id) == 0 ? 1 : 0;
  }
  engine.cancel(plain_id);
  EXPECT_GT(steps_alone, 0);
  EXPECT_EQ(beside, trace_of(engine, slow));
}

TEST(Engine, WhatIsCachedSaysNothingOfAnyOneTokenOfAnotherPrompt) {
  for (const char* family : {"llama", "qwen3_5_moe"}) {
    const TinyLanguageModel tiny(family);
    const std::string start = random_digits(140, 1), end = "<answer>";
    const auto chat = [&](const std::string& text, const std::string& scope = "") {
      Request request = request_for(start + text + end, 1);
      request.reusable_tokens = std::ssize(start + text);
      request.cache_scope = scope;
      return request;
    };
    // A guess is sent twice, since the first may leave a snapshot where the two prompts part.
    const auto cached_after = [&](const std::string& secret, const Request& guess) {
      Engine engine = tiny.engine({.cache_bytes = kRoomyCache, .cache_block = 64});
      std::array<int64_t, 3> cached = {};
      trace_of(engine, chat(secret));
      trace_of(engine, guess, &cached[0]);
      trace_of(engine, guess, &cached[1]);
      Request other_end = guess;
      other_end.prompt[start.size() + 3] = 'z';
      trace_of(engine, other_end, &cached[2]);
      return cached;
    };
    for (const std::string guess : {"7???", "73??", "739?"}) {
      EXPECT_EQ(cached_after("7391.", chat(guess)), cached_after("0000.", chat(guess))) << family << " " << guess;
    }
    EXPECT_EQ(cached_after("7391.", chat("7391.", "other"))[0], 0) << family;
    EXPECT_EQ(cached_after("7391.", chat("7391. And a second turn."))[0], std::ssize(start) + 5) << family;
    Engine engine = tiny.engine({.cache_bytes = kRoomyCache, .cache_block = 64});
    int64_t cached = 0;
    trace_of(engine, request_for(start + "73", 1));
    trace_of(engine, chat("7391."), &cached);
    EXPECT_EQ(cached % 64, 0) << "a guess that was sent first must not be reused";
    EXPECT_EQ(cached_after("7391.", chat("????"))[2], 128) << family;
  }
}

TEST(Engine, OneSeedRepeatsItsTextAndAnotherChangesIt) {
  Engine engine = tiny_hybrid_model().engine();
  const auto sampled = [&](uint64_t seed) {
    Request request = request_for("seed");
    request.sampling = {.temperature = 2, .seed = seed};
    return generate(engine, request).tokens;
  };
  EXPECT_EQ(sampled(1), sampled(1));
  EXPECT_NE(sampled(1), sampled(2));
}

TEST(Engine, ACancelledPromptFreesItsPlaceAndKeepsItsWork) {
  Engine engine = tiny_hybrid_model().engine({.cache_bytes = kRoomyCache, .batch = {.chunk_alone = 16}});
  const Request request = request_for(random_digits(40, 1));
  const RequestId id = engine.add(request);
  EXPECT_TRUE(engine.step().empty());
  engine.cancel(id);
  EXPECT_TRUE(engine.idle());
  Engine fresh = tiny_hybrid_model().engine();
  int64_t cached = 0;
  EXPECT_EQ(trace_of(engine, request, &cached), trace_of(fresh, request));
  EXPECT_EQ(cached, 16);
}

TEST(Engine, TheContextBoundsPromptAndAnswer) {
  Engine engine = tiny_hybrid_model().engine({.context = 12});
  EXPECT_THAT(error_of([&] { engine.add(request_for(random_digits(15, 1))); }),
              AllOf(HasSubstr("15"), HasSubstr("12")));
  const auto completions = testing::generate_all(
      engine, {{.prompt = {1, 2, 3}, .ignore_end = true}, request_for("abcde", 99), request_for("a", 0)});
  EXPECT_EQ(completions[0].tokens.size(), 9);
  EXPECT_EQ(completions[1].tokens.size(), 7);
  EXPECT_EQ(completions[2].tokens.size(), 0);
  for (const Completion& completion : completions) EXPECT_EQ(completion.finish, Finish::kLength);
}

TEST(Engine, RefusesBadRequestsByName) {
  Engine engine = tiny_hybrid_model().engine();
  const auto refusal = [&](const Request& request) { return error_of([&] { engine.add(request); }); };
  EXPECT_THAT(refusal({}), HasSubstr("no tokens"));
  EXPECT_THAT(refusal({.prompt = {512}}), HasSubstr("512"));
  EXPECT_THAT(refusal({.prompt = {1}, .sampling = {.top_p = 2}}), HasSubstr("top_p"));
  EXPECT_THAT(refusal({.prompt = {1}, .sampling = {.logit_bias = {{-1, 1}}}}), HasSubstr("logit_bias"));
  EXPECT_THAT(refusal({.prompt = {1}, .stop_strings = {""}}), HasSubstr("stop"));
  EXPECT_TRUE(engine.idle());
}

TEST(Engine, CanBeUsedAgainAfterAStepThrows) {
  Engine engine = tiny_hybrid_model().engine();
  const Trace before = trace_of(engine, request_for("abc"));
  Request failing = request_for("abc");
  failing.process_logits = [](auto, auto) { fail(ErrorKind::kInput, "from the callback"); };
  EXPECT_EQ(error_of([&] { testing::generate_all(engine, {request_for("x"), failing}); }), "from the callback");
  EXPECT_EQ(trace_of(engine, request_for("abc")), before);
}

TEST(PrefixCache, StaysWithinItsBytesAndKeepsWhatIsUsed) {
  SequenceState state;
  state.layers.emplace_back().recurrent.resize(1000);
  PrefixCache cache(50'000, 256, 1);
  const Request favourite = {.prompt = {-1, -2}};
  cache.insert(favourite, 2, state);
  for (Token chat = 0; chat < 1000; ++chat) {
    cache.insert({.prompt = std::vector<Token>(300, chat)}, 1 + chat % 300, state);
    ASSERT_LE(cache.bytes(), 50'000);
    ASSERT_EQ(cache.find(favourite, 2).length, 2);
  }
  EXPECT_GE(cache.entries(), 9);
  EXPECT_EQ(cache.find({.prompt = {0, 0}}, 2).snapshot, nullptr);
}

TEST(PrefixCache, CountsSharedBlocksOnceAndSparesThoseInUse) {
  SequenceState state;
  state.layers.emplace_back().recurrent.resize(1);
  PrefixCache cache(1'000'000, 256, 1);
  for (const int length : {64, 128, 192}) {
    state.layers[0].cache.prepare(length - 64, length, 100'000);
    cache.insert({.prompt = std::vector<Token>(length)}, length, state);
  }
  EXPECT_NEAR(cache.bytes(), 300'000, 2000);
  const SequenceState* in_use = &state;
  cache.shrink(2000, {&in_use, 1});
  EXPECT_EQ(cache.entries(), 3);
  cache.shrink(2000);
  EXPECT_EQ(cache.bytes(), 0);
}

TEST(Benchmark, CountsEverySequenceAndLeavesTheContextUntimed) {
  const TinyLanguageModel& tiny = tiny_hybrid_model();
  const auto run = [&](int64_t context) {
    return run_benchmark(tiny.model, *tiny.backend,
                         {.prompt_tokens = 8, .decode_tokens = 3, .batch = 2, .context = context});
  };
  const auto attention = [](const BenchmarkPhase& phase) {
    return phase.profile.entries[static_cast<int>(Operation::kAttention)].multiply_adds;
  };
  const BenchmarkResult near = run(0), far = run(40);
  EXPECT_EQ(far.prefill.tokens, 16);
  EXPECT_EQ(far.decode.tokens, 6);
  EXPECT_EQ(attention(far.prefill), attention(near.prefill));
  EXPECT_GT(attention(far.decode), 3 * attention(near.decode));
}

}  // namespace
}  // namespace bitsmith
