#include <gmock/gmock.h>

#include <map>

#include "engine/benchmark.h"
#include "engine/generate.h"
#include "engine/prefix_cache.h"
#include "support/errors.h"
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
  for (unsigned step = 0; step < 8 || !engine.idle(); ++step) {
    if (step < 8) {
      Request request = request_for(random_digits(1 + step * 29 % 80, step), 14 - step * 5 % 11);
      if (step % 4 == 3) request.sampling = {.temperature = 1, .top_p = 0.9, .seed = step};
      requests[engine.add(request)] = request;
    }
    const auto events = engine.step();
    for (const Event& event : events) traces[event.id].emplace_back(event.token, event.logprob);
    widest = std::max<int64_t>(widest, std::ssize(events));
  }
  EXPECT_GE(widest, 3);
  for (const auto& [id, request] : requests) EXPECT_EQ(traces[id], fresh(request)) << id;
}

TEST_P(EngineEquality, ACachedPrefixGivesWhatAFreshEngineGives) {
  Engine engine = make_engine({.cache_bytes = kRoomyCache});
  const std::string start = random_digits(70, 1);
  // The second prompt shows where the two part; the third resumes there; the last two repeat and extend the first.
  for (const auto& [ending, expected_cached] :
       {std::pair{"BBBBB", 0}, {"CCC", 0}, {"DDDD", 70}, {"BBBBB", 74}, {"BBBBBEE", 74}}) {
    const Request request = request_for(start + ending);
    int64_t cached = -1;
    EXPECT_EQ(trace_of(engine, request, &cached), fresh(request)) << ending;
    EXPECT_EQ(cached, expected_cached) << ending;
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
  const auto completions =
      generate_all(engine, {{.prompt = {1, 2, 3}, .ignore_end = true}, request_for("abcde", 99), request_for("a", 0)});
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
  EXPECT_EQ(error_of([&] { generate_all(engine, {request_for("x"), failing}); }), "from the callback");
  EXPECT_EQ(trace_of(engine, request_for("abc")), before);
}

TEST(PrefixCache, StaysWithinItsBytesAndKeepsWhatIsUsed) {
  SequenceState state;
  state.layers.emplace_back().recurrent.resize(1000);
  PrefixCache cache(50'000, 256);
  const std::vector<Token> favourite = {-1, -2};
  cache.insert(favourite, state);
  for (Token chat = 0; chat < 1000; ++chat) {
    cache.insert(std::vector<Token>(1 + chat % 300, chat), state);
    ASSERT_LE(cache.bytes(), 50'000);
    ASSERT_EQ(cache.find(favourite).length, 2);
  }
  EXPECT_GE(cache.entries(), 9);
  EXPECT_EQ(cache.find(std::vector<Token>{0, 0}).state, nullptr);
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
