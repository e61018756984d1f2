#include "engine/answer.h"

#include <gmock/gmock.h>

#include <cmath>

#include "support/served_model.h"

namespace bitsmith {
namespace {

using ::testing::ElementsAre;
using testing::tiny_hybrid_model;
using testing::TinyLanguageModel;

struct Scripted {
  std::vector<Token> tokens;
  std::vector<std::string> pieces;
  std::string text;
  std::optional<Finish> finish;
};

// Plays a model whose likeliest token is always the next of `script`, after the last row, which is padding.
Scripted play_script(const std::vector<Token>& script, Request request, const Vocabulary& vocabulary) {
  constexpr int kVocab = 600;
  request.prompt = {1};
  request.max_tokens = request.max_tokens.value_or(std::ssize(script));
  Answer answer(std::move(request), vocabulary);
  Sampler sampler;
  Scripted result;
  for (size_t i = 0; !result.finish; ++i) {
    std::vector<float> logits(kVocab);
    logits[script.at(i)] = 50;
    logits.back() = 90;
    const Event event = answer.advance(logits, padding_rows(vocabulary, kVocab), sampler);
    result.tokens.push_back(event.token);
    result.text += result.pieces.emplace_back(event.text);
    result.finish = event.finish;
  }
  return result;
}

Scripted play_text(std::string_view text, Request request = {}) {
  const std::vector<uint8_t> bytes(text.begin(), text.end());
  return play_script({bytes.begin(), bytes.end()}, std::move(request), tiny_hybrid_model().vocabulary());
}

TEST(Answer, NeverSamplesAPaddingRow) {
  EXPECT_EQ(play_text("abc").text, "abc");
  EXPECT_EQ(play_text("abc", {.sampling = {.temperature = 1, .seed = 1}}).text, "abc");
}

TEST(Answer, HoldsACharacterBackUntilItIsWhole) {
  EXPECT_THAT(play_text("a😀").pieces, ElementsAre("a", "", "", "", "😀"));
  const Scripted cut = play_text("a😀", {.max_tokens = 3});
  EXPECT_EQ(cut.text, tiny_hybrid_model().tokenizer.decode(cut.tokens));
  EXPECT_EQ(cut.finish, Finish::kLength);
}

TEST(Answer, EachOfTheModelsEndTokensStopsItUnprinted) {
  Vocabulary vocabulary = make_vocabulary(tiny_hybrid_model().tokenizer);
  vocabulary.stop_tokens.push_back('!');
  for (const Token end : {Token{'!'}, TinyLanguageModel::kEndOfTurn}) {
    const Scripted result = play_script({'a', end, 'b'}, {}, vocabulary);
    EXPECT_EQ(result.text, "a");
    EXPECT_EQ(result.finish, Finish::kStop);
  }
  EXPECT_EQ(play_script({'a', '!', 'b'}, {.ignore_end = true}, vocabulary).text, "a!b");
}

TEST(Answer, AStopStringMaySpanTokens) {
  const Scripted result = play_text("one two three", {.stop_strings = {"ne tw"}});
  EXPECT_THAT(result.pieces, ElementsAre("o", "", "", "", "", ""));
  EXPECT_EQ(result.finish, Finish::kStop);
  const Scripted near_miss = play_text("one ten ne t", {.stop_strings = {"ne tw"}});
  EXPECT_EQ(near_miss.text, "one ten ne t");
  EXPECT_EQ(near_miss.finish, Finish::kLength);
}

TEST(StopStrings, CutsWhereFindDoesHoweverTheTextArrives) {
  std::mt19937 random(2);
  const auto word = [&](size_t length) {
    std::string text(length, 'a');
    for (char& letter : text) letter = random() % 2 == 0 ? 'a' : 'b';
    return text;
  };
  for (int trial = 0; trial < 500; ++trial) {
    const std::string text = word(30), stop = word(1 + random() % 7);
    StopStrings stops({stop});
    std::string passed;
    for (size_t at = 0, size = 0; at < text.size(); at += size)
      passed += stops.add(text.substr(at, size = random() % 5));
    EXPECT_EQ(stops.found(), text.find(stop) != std::string::npos);
    EXPECT_EQ(passed + stops.finish(), text.substr(0, text.find(stop)));
  }
}

TEST(Answer, AThinkBlockMayOpenWithSeveralTokens) {
  const ThinkingLimit limit{1, 'c', ']', false, {']'}, {'a', 'b'}};
  EXPECT_EQ(play_text("bcaabcxyz", {.thinking_limit = limit}).text, "bcaabcx]z");
}

TEST(Answer, TheThinkingLimitClosesOnlyAnOpenBlock) {
  const auto limited = [](std::string_view text, bool starts_open) {
    return play_text(text, {.thinking_limit = ThinkingLimit{2, '[', ']', starts_open, {'.', ']'}}}).text;
  };
  EXPECT_EQ(limited("abcdef", true), "ab.]ef");
  EXPECT_EQ(limited("[abcdef", false), "[ab.]ef");
  EXPECT_EQ(limited("a]cdef", true), "a]cdef");
  EXPECT_EQ(limited("abcdef", false), "abcdef");
}

TEST(Answer, ReportsLogProbabilities) {
  Answer answer({.prompt = {0}, .max_tokens = 1, .top_logprobs = 2, .all_logprobs = true}, {});
  std::vector<float> logits = {std::log(1.0F), std::log(5.0F), std::log(2.0F)};
  Sampler sampler;
  const Event event = answer.advance(logits, {}, sampler);
  EXPECT_NEAR(event.logprob, std::log(5.0 / 8), 1e-6);
  ASSERT_EQ(event.top_logprobs.size(), 2);
  EXPECT_EQ(event.top_logprobs[1].token, 2);
  EXPECT_NEAR(event.top_logprobs[1].logprob, std::log(2.0 / 8), 1e-6);
  EXPECT_NEAR(event.all_logprobs.at(0), std::log(1.0 / 8), 1e-6);
}

}  // namespace
}  // namespace bitsmith
