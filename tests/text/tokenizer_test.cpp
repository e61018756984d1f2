#include "text/tokenizer.h"

#include <gmock/gmock.h>

#include <random>

#include "base/file.h"
#include "base/utf8.h"
#include "support/errors.h"
#include "support/files.h"
#include "text/detokenizer.h"
#include "text/tokenizer/pre_tokenizer.h"

namespace bitsmith {
namespace {

using ::testing::ElementsAre;
using testing::error_of;
using ::testing::HasSubstr;

// Ids 0 to 255 are the bytes, then come "aa", "aaaa", "ab", <|end|>, <|stop|> and <think>.
std::string byte_tokenizer_json(std::string_view more = "") {
  std::string vocab;
  for (int byte = 0; byte < 256; ++byte) {
    const PreTokenizerStep spell = SpellBytes{};
    each_word({&spell, 1}, std::string(1, static_cast<char>(byte)), true, [&](std::string_view name) {
      vocab += fmt::format("\"{}{}\": {},", name == "\"" || name == "\\" ? "\\" : "", name, byte);
    });
  }
  return R"({"added_tokens": [{"content": "<|end|>", "special": true}, {"content": "<|stop|>", "special": true},
    {"content": "<think>"}], "pre_tokenizer": {"type": "ByteLevel"}, "decoder": {"type": "ByteLevel"},)" +
         std::string(more) + R"("model": {"merges": ["a a", ["aa", "aa"], "a b"], "vocab": {)" + vocab +
         R"("aa": 256, "aaaa": 257, "\u0061b": 258}}})";
}

Tokenizer byte_tokenizer(std::string_view more = "") { return Tokenizer::parse(byte_tokenizer_json(more), "t.json"); }

TEST(Tokenizer, MergesByRankThenFromTheLeft) {
  EXPECT_THAT(byte_tokenizer().encode("aaaaaab ab<think>"), ElementsAre(257, 256, 'b', ' ', 258, 261));
}

TEST(Tokenizer, RandomTextComesBack) {
  const Tokenizer tokenizer = byte_tokenizer();
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    std::string text;
    for (int i = 0; i < trial % 40; ++i)
      append_utf8(text, random() % 2 == 0 ? U"ab \n😀"[random() % 5] : random() % 0xD800);
    EXPECT_EQ(tokenizer.decode(tokenizer.encode(text)), text);
  }
}

// Quadratic work on any of these would take hours.
TEST(Tokenizer, LongRunsAreNotQuadratic) {
  const Tokenizer tokenizer = byte_tokenizer(R"("normalizer": {"type": "NFC"},)");
  EXPECT_EQ(tokenizer.encode(std::string(1 << 20, 'a')), std::vector<Token>(1 << 18, 257));
  EXPECT_EQ(tokenizer.encode(std::string(1 << 20, ' ')).size(), 1U << 20);
  std::string marks = "q";
  for (int i = 0; i < 1 << 17; ++i) marks += "\u0307\u0323";
  EXPECT_TRUE(tokenizer.decode(tokenizer.encode(marks)).starts_with("q\u0323\u0323"));
}

TEST(Tokenizer, ComposesUnderNfc) {
  EXPECT_THAT(byte_tokenizer(R"("normalizer": {"type": "NFC"},)").encode("e\u0301"), ElementsAre(0xC3, 0xA9));
}

TEST(Tokenizer, IdsWithoutTextAreHarmless) {
  const Tokenizer tokenizer = byte_tokenizer();
  EXPECT_EQ(tokenizer.size(), 262);
  EXPECT_FALSE(tokenizer.has_text(262) || tokenizer.has_text(-1));
  const std::vector<Token> tokens = {'a', 248319, -5, 259, 261};
  EXPECT_EQ(tokenizer.decode(tokens), "a<|end|><think>");
  EXPECT_EQ(tokenizer.decode(tokens, SkipSpecial::kYes), "a<think>");
}

TEST(Tokenizer, StopsAreTheUnionOfAllConfigs) {
  const testing::TempFolder folder;
  write_file(folder / "tokenizer.json", "\xEF\xBB\xBF" + byte_tokenizer_json());
  write_file(folder / "config.json", R"({"eos_token_id": null, "text_config": {"eos_token_id": 259}})");
  write_file(folder / "generation_config.json", R"({"eos_token_id": [7, 259]})");
  write_file(folder / "tokenizer_config.json", R"({"bos_token": null, "eos_token": {"content": "<|stop|>"}})");
  const Tokenizer tokenizer = Tokenizer::load(folder.path());
  EXPECT_EQ(std::vector(tokenizer.stop_tokens().begin(), tokenizer.stop_tokens().end()), (std::vector{7, 259, 260}));
  EXPECT_FALSE(tokenizer.bos_token());
}

TEST(Tokenizer, APromptThatHasTheBeginTokenGetsNoSecond) {
  const Tokenizer tokenizer = byte_tokenizer(R"("post_processor": {"type": "TemplateProcessing",
      "single": [{"SpecialToken": {"id": "b"}}, {"Sequence": {}}], "special_tokens": {"b": {"ids": [259]}}},)");
  EXPECT_EQ(tokenizer.encode("", AddSpecial::kYes), (std::vector{259}));
  EXPECT_EQ(tokenizer.encode("x", AddSpecial::kYes), (std::vector<Token>{259, 'x'}));
  EXPECT_EQ(tokenizer.encode("<|end|>x", AddSpecial::kYes), (std::vector<Token>{259, 'x'}));
  EXPECT_EQ(tokenizer.encode("<|end|>x", AddSpecial::kAlways), (std::vector<Token>{259, 259, 'x'}));
}

TEST(Tokenizer, FingerprintFollowsTheVocabularyAlone) {
  std::string renamed = byte_tokenizer_json();
  renamed.replace(renamed.find("think"), 5, "thank");
  EXPECT_NE(Tokenizer::parse(renamed, "t.json").fingerprint(), byte_tokenizer().fingerprint());
  EXPECT_EQ(byte_tokenizer(R"("version": "2",)").fingerprint(), byte_tokenizer().fingerprint());
}

TEST(Tokenizer, RefusesByName) {
  const auto error_in = [](std::string_view json) { return error_of([&] { Tokenizer::parse(json, "t.json"); }); };
  EXPECT_THAT(error_in(byte_tokenizer_json(R"("normalizer": {"type": "Bert"},)")),
              HasSubstr("t.json: normalizer Bert"));
  EXPECT_THAT(error_in(byte_tokenizer_json(R"("normalizer": 3,)")), HasSubstr("\"normalizer\" is malformed"));
  EXPECT_THAT(error_in(R"({"model": {"type": "Unigram", "vocab": [["a", 0]]}})"), HasSubstr("Unigram"));
  EXPECT_THAT(error_in(R"({"model": {"vocab": {"a": 0}, "merges": ["a a"]}})"), HasSubstr("not in the vocabulary"));
  EXPECT_THAT(error_in(R"({"model": {"vocab": {"a": 2000000000}}})"), HasSubstr("past the limit"));
  EXPECT_THAT(error_in("version https://git-lfs"), HasSubstr("Git LFS"));
  EXPECT_THAT(error_of([] { byte_tokenizer().encode("a\xFF"); }), HasSubstr("not UTF-8 at byte 1"));
  const std::string whole = byte_tokenizer_json();
  for (size_t size = 0; size < whole.size(); size += 37) {
    EXPECT_THAT(error_in(whole.substr(0, size)), HasSubstr("t.json: "));
  }
}

TEST(Detokenizer, HoldsBackPartOfACharacter) {
  Detokenizer detokenizer(byte_tokenizer());
  for (const Token byte : {0xF0, 0x9F, 0x98}) EXPECT_EQ(detokenizer.add(byte), "");
  EXPECT_EQ(detokenizer.add(0x80), "😀");
  EXPECT_EQ(detokenizer.add(0xF0), "");
  EXPECT_EQ(detokenizer.finish(), kReplacementCharacter);
}

TEST(Detokenizer, PiecesOfAnyBytesJoinToTheRepairedWhole) {
  const Tokenizer tokenizer = byte_tokenizer();
  constexpr std::string_view kBytes = "a\x80\x9F\xA0\xBF\xC0\xC3\xE0\xED\xF0\xF4\xFF";
  std::mt19937 random(2);
  for (int trial = 0; trial < 2000; ++trial) {
    Detokenizer detokenizer(tokenizer);
    std::string bytes, joined;
    for (int i = 0; i < 8; ++i) {
      bytes += kBytes[random() % kBytes.size()];
      joined += detokenizer.add(static_cast<unsigned char>(bytes.back()));
      ASSERT_TRUE(is_valid_utf8(joined));
    }
    ASSERT_EQ(joined + detokenizer.finish(), repair_utf8(bytes));
  }
}

}  // namespace
}  // namespace bitsmith
