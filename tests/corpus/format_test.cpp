#include "corpus/corpus_fixture.h"
#include "corpus/documents.h"
#include "corpus/text_file.h"

namespace bitsmith::testing {
namespace {

using namespace std::string_view_literals;
using ::testing::HasSubstr;

// The texts of a file, each followed by a zero byte, without the cost of tokenizing them.
struct Collector : DocumentSink {
  explicit Collector(const fs::path& path) { read_documents(path, *this); }
  bool add_text(std::string_view part, End end) override {
    texts.append(part).append(end == End::kNotYet ? 0 : 1, '\0');
    longest_part = std::max(longest_part, part.size());
    return true;
  }
  bool add_chat(const Json&, const std::string&) override { return ++chats > 0; }

  std::string texts;
  size_t longest_part = 0;
  int chats = 0;
};

class Formats : public CorpusTest {
 protected:
  struct Spellings {
    std::string text, json, csv;
  };

  Spellings random_text(int characters) {
    const Spellings alphabet[] = {{"a", "a", "a"},        {" ", " ", " "},
                                  {"\n", "\\n", "\n"},    {",", ",", ","},
                                  {"\"", "\\\"", "\"\""}, {"\\", "\\\\", "\\"},
                                  {"]}", "]}", "]}"},     {"é", "\\u00e9", "é"},
                                  {"灯", "灯", "灯"},     {"🕯", "\\ud83d\\udd6f", "🕯"}};
    Spellings all{"a", "a", "a"};
    while (characters-- > 0) {
      const Spellings& next = alphabet[random_() % std::size(alphabet)];
      all.text += next.text;
      all.json += next.json;
      all.csv += next.csv;
    }
    return all;
  }

  static std::string as_windows_saves(std::string_view text) {
    std::string saved = "\xEF\xBB\xBF";
    for (const char c : text) saved += c == '\n' ? "\r\n" : std::string(1, c);
    return saved;
  }
};

TEST_F(Formats, RandomTextsSurviveEveryContainerUnderAnyName) {
  std::string texts, lines, list, table = "id;Text\n";
  for (int row = 0; row < 60; ++row) {
    const Spellings text = random_text(static_cast<int>(random_() % 6000));
    texts += text.text + '\0';
    lines += R"({"text": ")" + text.json + "\"}\n";
    list += (list.empty() ? "[\n" : ",\n") + (" {\n  \"text\": \"" + text.json + "\"\n }");
    table += "7;\"" + text.csv + "\"\n";
  }
  for (const std::string& stored : {lines, list + "]", "{\"data\": " + list + "]}", table}) {
    for (const char* name : {"a.JSONL", "a.csv", "a.txt", "a"}) {
      EXPECT_TRUE(Collector(file(name, stored)).texts == texts) << name << stored.substr(0, 12);
    }
    EXPECT_TRUE(Collector(file("a.gz", gzipped(as_windows_saves(stored)))).texts == texts) << stored.substr(0, 12);
  }
}

TEST_F(Formats, BlocksMayEndAnywhereInPlainText) {
  const std::string text = repeated("🕯é\n", 20'000);
  for (std::string lead; lead.size() < 8; lead += "a") {
    EXPECT_TRUE(Collector(file("a.txt", as_windows_saves(lead + text))).texts == lead + text + '\0') << lead;
  }
}

TEST_F(Formats, ALargeRecordComesInParts) {
  const Spellings text = random_text(800'000);
  ASSERT_GT(text.json.size(), kMaxRecordBytes);
  const Collector read(file("a.json", R"({"data": [{"id": 1, "text": ")" + text.json + R"("}, "next"]})"));
  EXPECT_TRUE(read.texts == text.text + '\0' + "next" + '\0');
  EXPECT_LT(read.longest_part, 100'000);

  const std::string turn = R"({"role": "user", "content": ")" + std::string(100'000, 'a') + "\"}";
  EXPECT_EQ(Collector(file("a.json", R"({"messages": [)" + repeated(turn + ",", 24) + turn + "]}")).chats, 3);
  EXPECT_EQ(text_of("a.json", R"({"image": ")" + text.json + R"(", "text": "T"})"), "T\n\n");
  EXPECT_THAT(warnings_, HasSubstr(R"(the field "image")"));
}

TEST_F(Formats, ProseThatLooksALittleLikeDataStaysProse) {
  for (const char* prose :
       {"[1] Lamps, p. 4.\n[2] Wicks, p. 9.\n", "{{Infobox lamp}}\nA lamp.", "\"Hush.\"\n\"Why?\"\n",
        "PAR1 is a receptor.", "Well, then.\nNo, never.\nYes, now.\nOh, no.\n", "text\nmore\n"}) {
    EXPECT_EQ(text_of("a.txt", prose), prose);
    EXPECT_EQ(warnings_, "");
  }
  for (const char* doubtful : {"{\"text\": \"a\"}\nis a record.", "{\"level\": 3}\n", "x,y\n1,2\n3,4\n5,6\n"}) {
    EXPECT_EQ(text_of("a.txt", doubtful), doubtful);
    EXPECT_THAT(warnings_, HasSubstr("is read as plain text"));
  }
}

TEST_F(Formats, TablesAsSpreadsheetsSaveThem) {
  EXPECT_EQ(text_of("a.csv", "Lamps\n\nprompt, response\nQ,A,\n,\n"), "[user:Q][assistant:A]");
  EXPECT_THAT(warnings_, HasSubstr("line 3: this is taken for the header"));
  EXPECT_EQ(text_of("a.tsv", "id\ttext\n1\t\"Hush,\" he said\n2\t\n"), "\"Hush,\" he said\n\n");
}

TEST_F(Formats, WhatCannotBeReadIsNamedByItsCause) {
  const std::string packed = gzipped(random_text(999).text), deep(3'000'000, '[');
  const std::tuple<const char*, std::string_view, const char*> cases[] = {
      {"a.jsonl", "PAR1\x15\x04\x15", "is a Parquet file"},
      {"a", "ARROW1\0\0"sv, "is an Arrow file"},
      {"a.txt", "\x28\xB5\x2F\xFD", "zstd"},
      {"a.txt", "PK\x03\x04", "zip"},
      {"a.csv", "\xFF\xFEt\0"sv, "UTF-16"},
      {"a.txt", "version https://git-lfs.github.com/spec/v1\nsize 9\n", "Git LFS pointer"},
      {"a.gz", std::string_view(packed).substr(0, packed.size() - 9), "cut short"},
      {"a.txt", "a\n\xFF", "line 2: this is not UTF-8"},
      {"a.jsonl", "\"a\"\n{\"text\": \"b\n\"c\"", "line 2: not valid JSON"},
      {"a.json", "[\"a\",\n\"b\"", "line 2: not valid JSON: the file ends"},
      {"a.json", deep, "split it into records"},
      {"a.csv", "x,y\n1,2\n", "no header names a column of text"},
      {"a.csv", "id,text\n1,a\n2,\"b\n3,c\n", "line 3: a quoted cell is not closed"},
      {"a.csv", "text\na\nb, c\n", "line 3: the row has 2 cells"}};
  for (const auto& [name, contents, cause] : cases) EXPECT_THAT(text_of(name, contents), HasSubstr(cause));
}

TEST_F(Formats, ReadingStopsOnceThereAreEnoughTokens) {
  EXPECT_EQ(text_of("a.txt", repeated("12345678\n", 100'000) + "\xFF", 4), "1234");
  EXPECT_EQ(text_of("a.json", "[" + repeated("\"12345678\",", 100'000) + "?", 4), "1234");
}

}  // namespace
}  // namespace bitsmith::testing
