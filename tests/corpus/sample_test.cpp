#include <algorithm>
#include <set>

#include "corpus/corpus_fixture.h"
#include "corpus/text_sample.h"
#include "synth/synth.h"

namespace bitsmith::testing {
namespace {

class Sampling : public CorpusTest {
 protected:
  std::vector<Sequence> sample(std::string_view name, std::string_view contents, int64_t tokens = 4096) {
    TextReader reader(folder_.path());
    return sample_file(reader, file(name, contents), tokens, 128);
  }

  static std::set<Token> tokens_in(const std::vector<Sequence>& pieces) {
    std::set<Token> tokens;
    for (const Sequence& piece : pieces) tokens.insert(piece.begin(), piece.end());
    return tokens;
  }
};

// Each file is larger than the sample, which therefore has to be thinned.
TEST_F(Sampling, EveryTenthIsReachedHoweverTheTextIsStored) {
  std::string text, windows = "\xEF\xBB\xBF", record;
  for (char digit = '0'; digit <= '9'; ++digit) {
    const std::string line(99, digit);
    text += repeated(line + "\n", 2200);
    windows += repeated(line + "\r\n", 2200);
    record += repeated(line + "\\n", 2200);
  }
  const std::vector<Sequence> pieces = sample("a.txt", text);
  EXPECT_EQ(tokens_in(pieces).size(), 11);
  EXPECT_EQ(sample("a.txt.gz", gzipped(windows)), pieces);
  EXPECT_EQ(sample("a.jsonl", R"({"text": ")" + record + "\"}"), pieces);
}

TEST_F(Sampling, ATemplateThatPrintsTheDateGivesTheSameTextOnAnyDay) {
  write_file(folder_ / "chat_template.jinja", "{{ strftime_now('%Y-%m-%d %H') }} {{ messages[0].content }}");
  const auto bytes = [](std::string_view text) { return Sequence(text.begin(), text.end()); };
  EXPECT_EQ(TextReader(folder_.path()).encode_prompt("Hi"), bytes("2026-01-01 00 Hi"));
  EXPECT_EQ(sample("a.jsonl", R"({"messages": [{"role": "user", "content": "Hi"}]})").at(0), bytes("2026-01-01 00 Hi"));
}

TEST_F(Sampling, AlternatingRecordsAreBothReached) {
  const std::string pair =
      fmt::format("{{\"text\": \"{0}\"}}\n{{\"prompt\": \"{1}\"}}\n", std::string(900, '1'), std::string(900, '2'));
  EXPECT_THAT(tokens_in(sample("a.jsonl", repeated(pair, 1200))), ::testing::IsSupersetOf<Token>({'1', '2'}));
}

TEST_F(Sampling, ASmallFileIsUsedWhole) {
  const std::string chat = R"({"prompt": ")" + repeated("1 2 3 ", 600) + R"(", "response": "4"})";
  int64_t tokens = 0;
  for (const Sequence& piece : sample("a.jsonl", chat, 9000)) tokens += std::ssize(piece);
  EXPECT_EQ(tokens, std::ssize(TextReader(folder_.path()).read_start(folder_ / "a.jsonl")));
}

TEST_F(Sampling, EachPieceAndWindowHasOneBeginToken) {
  EXPECT_NE(sample("a.txt", "123")[0][0], kBegin);
  add_begin_token();
  use_template("<|endoftext|>{% for m in messages %}{{ m.content }}{% endfor %}");
  TextReader reader(folder_.path());
  EXPECT_EQ(cut_windows(reader.read_start(file("a.txt", "12345678")), 4, reader.begin_token()),
            (std::vector<Sequence>{{kBegin, '1', '2', '3'}, {kBegin, '5', '6', '7'}}));
  const fs::path chats = file("a.jsonl", R"({"prompt": "1234"} {"prompt": "567"})");
  EXPECT_EQ(cut_windows(reader.read_start(chats), 4, reader.begin_token()),
            (std::vector<Sequence>{{kBegin, '1', '2', '3'}, {kBegin, '5', '6', '7'}}));

  const std::string digits(200, '1');
  const std::vector<Sequence> pieces = sample("a.jsonl", fmt::format(R"("{0}" {{"prompt": "{0}"}})", digits));
  EXPECT_EQ(pieces.size(), 4);
  for (const Sequence& piece : pieces) {
    EXPECT_EQ(piece[0], kBegin);
    EXPECT_EQ(std::ranges::count(piece, kBegin), 1);
    EXPECT_THAT(piece.size(), ::testing::AnyOf(128, 74));
  }
}

}  // namespace
}  // namespace bitsmith::testing
