#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <numeric>

#include "engine/drafter.h"
#include "engine/generate.h"
#include "format/shard_writer.h"
#include "support/families.h"
#include "support/generate_all.h"
#include "support/served_model.h"

namespace bitsmith {
namespace {

using testing::TinyLanguageModel;

// A request that is made to answer with `script`. Sums of its logits show any difference in the state.
struct ForcedAnswer {
  ForcedAnswer(std::vector<Token> prompt, const std::vector<Token>& script) {
    request = {.prompt = std::move(prompt), .max_tokens = std::ssize(script), .ignore_end = true};
    request.process_logits = [script, sums = sums](std::span<const Token>, std::span<float> logits) {
      sums->push_back(std::accumulate(logits.begin(), logits.end(), 0.0));
      logits[script[sums->size() - 1]] = 1e6;
    };
  }

  std::shared_ptr<std::vector<double>> sums = std::make_shared<std::vector<double>>();
  Request request;
};

std::vector<Token> distinct_tokens(int count, unsigned seed) {
  std::vector<Token> tokens(200);
  std::iota(tokens.begin(), tokens.end(), 1);
  std::shuffle(tokens.begin(), tokens.end(), std::mt19937(seed));
  tokens.resize(count);
  return tokens;
}

std::vector<Token> with_edits(std::vector<Token> tokens, size_t period) {
  for (size_t i = period; i < tokens.size(); i += period) tokens[i] = 222;
  return tokens;
}

class DraftFamily : public ::testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(Each, DraftFamily, ::testing::ValuesIn(testing::all_families()));

TEST_P(DraftFamily, LookupChangesNoLogitAloneOrInABatch) {
  const TinyLanguageModel tiny(GetParam());
  const auto run = [&](Draft kind, int batch, int64_t& accepted) {
    std::vector<ForcedAnswer> all;
    std::vector<Request> requests;
    for (const unsigned seed : {1, 2}) {
      const std::vector<Token> text = distinct_tokens(40, seed);
      requests.push_back(all.emplace_back(text, with_edits(text, 9 + 4 * seed)).request);
    }
    Engine engine = tiny.engine({.batch = {.max_running = batch}, .drafting = {kind}});
    testing::generate_all(engine, requests);
    accepted = engine.load().accepted_tokens;
    EXPECT_EQ(engine.load().drafted_tokens > accepted, kind != Draft::kNone);
    return std::pair(*all[0].sums, *all[1].sums);
  };
  int64_t accepted = 0;
  const auto plain = run(Draft::kNone, 2, accepted);
  for (const int batch : {1, 2}) {
    EXPECT_EQ(run(Draft::kLookup, batch, accepted), plain);
    EXPECT_GT(accepted, 15);
  }
}

TEST(Drafts, SampledTokensAreThoseWithoutDrafts) {
  Request request{.prompt = {7, 8, 7, 7}, .max_tokens = 150, .ignore_end = true};
  request.sampling = {.temperature = 1, .seed = 3, .logit_bias = {{7, 30.F}, {8, 27.F}}};
  Engine plain = testing::tiny_hybrid_model().engine({.byte_cache = true});
  Engine drafting = testing::tiny_hybrid_model().engine({.byte_cache = true, .drafting = {Draft::kLookup}});
  const Completion completion = generate(drafting, request);
  EXPECT_EQ(completion.tokens, generate(plain, request).tokens);
  EXPECT_GT(completion.usage.accepted_tokens, 0);
  EXPECT_GT(completion.usage.drafted_tokens, completion.usage.accepted_tokens);
}

TEST(Drafts, ACallerThatStopsGetsNoFurtherToken) {
  Engine engine = testing::tiny_hybrid_model().engine({.drafting = {Draft::kLookup}});
  const std::vector<Token> text = distinct_tokens(40, 1);
  int drafted = 0;
  const Completion completion = generate(engine, ForcedAnswer(text, text).request,
                                         [&](const Event& event) { return (drafted += event.from_draft) == 0; });
  EXPECT_EQ(drafted, 1);
  EXPECT_FALSE(completion.finish);
}

TEST(Drafts, LookupBacksOffWhereItsGuessesFail) {
  std::mt19937 random(1);
  std::vector<Token> noise(200);
  for (Token& token : noise) token = static_cast<Token>(1 + random() % 12);
  Engine engine = testing::tiny_hybrid_model().engine({.drafting = {Draft::kLookup}});
  EXPECT_LT(generate(engine, ForcedAnswer({1}, noise).request).usage.drafted_tokens, 10);
}

TEST(ContextLookup, FindsTheLongestMatchAndThenTheLatest) {
  const auto source_after = [](const std::vector<Token>& tokens) {
    ContextLookup lookup;
    lookup.read(tokens, std::ssize(tokens));
    return lookup.chance(0) > 0 ? lookup.source() : -1;
  };
  EXPECT_EQ(source_after({1, 2, 3, 9, 5, 2, 3, 8, 1, 2, 3}), 3);
  EXPECT_EQ(source_after({1, 2, 3, 9, 5, 2, 3, 8, 7, 2, 3}), 7);
  EXPECT_EQ(source_after({1, 2, 3, 9, 3}), -1);
  EXPECT_EQ(source_after({1}), -1);
}

class MtpDrafts : public ::testing::Test {
 protected:
  void SetUp() override {
    const std::vector<TensorInfo> tensors = tiny_.model.config().mtp.value().tensors();
    std::vector<TensorLayout> layout;
    for (const TensorInfo& tensor : tensors) {
      Shape shape{tensor.count, tensor.rows, tensor.cols};
      shape.erase(shape.begin(), shape.end() - (tensor.kind == TensorKind::kStack ? 3 : tensor.is_matrix() ? 2 : 1));
      layout.push_back({tensor.name + (tensor.is_matrix() ? ".weight" : ""), DType::kF32, shape});
    }
    const ShardWriter shards(folder_ / "", layout, {});
    std::mt19937 random(1);
    for (const TensorLayout& tensor : layout) {
      std::vector<float> values(tensor.elements());
      for (float& value : values) value = std::normal_distribution(tensor.shape.size() == 1 ? 1.F : 0.F, 0.1F)(random);
      shards.write(tensor.name, 0, {reinterpret_cast<const uint8_t*>(values.data()), values.size() * sizeof(float)});
    }
    write_json(folder_ / "config.json", Json::object());
    head_ = std::make_shared<const MtpWeights>(tiny_.model.files, folder_ / "");
  }

  // An answer of which the head foresees all but the first token and every `period`th.
  std::vector<Token> foreseen_answer(int length, int period) const {
    Runner runner(tiny_.model, *tiny_.backend, Activations::kInt8);
    MtpRunner mtp(tiny_.model, *head_, runner);
    SequenceState state;
    int64_t position = 0;
    const auto feed = [&](std::span<const Token> tokens, Phase phase) {
      const Slice slice{&state, position, std::ssize(tokens)};
      runner.run(tokens, {&slice, 1}, phase);
      mtp.follow(state, std::exchange(position, position + slice.length), tokens, runner.hidden(), phase);
    };
    feed(prompt_, Phase::kPrompt);
    std::vector<Token> answer{5};
    while (std::ssize(answer) < length) {
      const std::span<const float> logits = mtp.predict(state, position, 0, answer.back());
      const auto guess = static_cast<Token>(std::ranges::max_element(logits) - logits.begin());
      feed({&answer.back(), 1}, Phase::kDecode);
      answer.push_back(answer.size() % period == 0 ? (guess + 1) % 200 : guess);
    }
    return answer;
  }

  Engine engine(Drafting drafting, int64_t chunk = 2048) const {
    return {tiny_.model,
            {},
            *tiny_.backend,
            {.cache_bytes = 100'000'000, .batch = {.chunk_alone = chunk}, .drafting = std::move(drafting)}};
  }

  const TinyLanguageModel& tiny_ = testing::tiny_hybrid_model();
  const std::vector<Token> prompt_ = distinct_tokens(50, 1);
  testing::TempFolder folder_;
  std::shared_ptr<const MtpWeights> head_;
};

TEST_F(MtpDrafts, TheHeadKeepsUpThroughChunksDraftsAndTheCacheAndChangesNoLogit) {
  const std::vector<Token> answer = foreseen_answer(40, 1000);
  Engine plain = engine({}), drafting = engine({Draft::kMtp, 1, head_}, 7);
  const ForcedAnswer expected(prompt_, answer);
  generate(plain, expected.request);
  for (const int64_t cached : {0, 49}) {
    const ForcedAnswer scripted(prompt_, answer);
    const Usage usage = generate(drafting, scripted.request).usage;
    EXPECT_EQ(*scripted.sums, *expected.sums);
    EXPECT_EQ(usage.cached_tokens, cached);
    EXPECT_EQ(usage.drafted_tokens, 19);
    EXPECT_EQ(usage.accepted_tokens, 19);
  }
}

TEST_F(MtpDrafts, WrongDraftsLeaveNoTraceAndBecomeRare) {
  for (const int period : {5, 1}) {
    const std::vector<Token> answer = foreseen_answer(100, period);
    Engine plain = engine({}), drafting = engine({Draft::kMtp, 3, head_});
    const ForcedAnswer expected(prompt_, answer), scripted(prompt_, answer);
    generate(plain, expected.request);
    const Usage usage = generate(drafting, scripted.request).usage;
    EXPECT_EQ(*scripted.sums, *expected.sums);
    EXPECT_EQ(usage.accepted_tokens > 0, period > 1);
    EXPECT_GT(usage.drafted_tokens, usage.accepted_tokens);
    EXPECT_LT(usage.drafted_tokens - usage.accepted_tokens, 25);
  }
}

}  // namespace
}  // namespace bitsmith
