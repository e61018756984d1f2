#include <algorithm>

#include "corpus/corpus_fixture.h"
#include "corpus/task_file.h"

namespace bitsmith::testing {
namespace {

using ::testing::HasSubstr;

class Layouts : public CorpusTest {
 protected:
  void expect_all_read_as(std::string_view expected, std::initializer_list<const char*> records) {
    for (const char* record : records) {
      EXPECT_EQ(text_of("a.jsonl", record), expected) << record;
      EXPECT_EQ(warnings_, "") << record;
    }
  }
};

TEST_F(Layouts, Texts) {
  expect_all_read_as(
      "Q\nA\n\n", {R"("Q\nA")", R"({"text": "Q\nA", "id": "row of the first kind", "score": NaN})",
                   R"({"content": "Q\nA", "text": null})", R"({"Text": ["Q", "A"]})", R"({"text": "Q", "code": "A"})",
                   R"({"prompt": "Q", "code": "A"})", R"({"prompt": "Q\n", "canonical_solution": "A"})",
                   R"({"data": [{"text": "Q\nA"}]})", R"({"instruction": "Q", "output": "A", "text": "Q\nA"})",
                   "null\n{\"text\": null}\n{}\n{\n  \"text\": \"Q\\nA\"\n}\n"});
}

TEST_F(Layouts, Exchanges) {
  expect_all_read_as(
      "[user:Q][assistant:A]",
      {R"({"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}], "prompt": "Q"})",
       R"({"conversations": [{"from": "human", "value": "Q"}, {"from": "chatgpt", "content": "A"}]})",
       R"({"conversation": [{"role": "User", "text": "Q"}, {"role": "model", "parts": [{"text": "A"}]}]})",
       R"({"messages": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}], "chosen": "A"})",
       R"({"messages": "[{\"role\": \"user\", \"content\": \"Q\"}, {\"role\": \"gpt\", \"content\": \"A\"}]"})",
       R"([{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}])",
       R"([[{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]])",
       R"({"prompt": [{"role": "user", "content": "Q"}], "completion": [{"role": "assistant", "content": "A"}]})",
       R"({"prompt": "Q", "chosen": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]})",
       R"({"conversations": ["Q", "A"]})", R"({"conversation": [{"human": "Q", "assistant": "A"}]})",
       R"({"question": "Q", "answer": "A"})", R"({"instruction": "Q", "completion": "A", "output": null})",
       R"({"input": "Q", "output": "A"})", R"({"system_prompt": "", "question": "Q", "response": "A"})",
       R"({"instruction": "Q", "instances": [{"input": "", "output": "A"}]})"});
  expect_all_read_as("[user:Q\n\nI][assistant:7]", {R"({"instruction": "Q", "input": "I", "output": 7})",
                                                    R"({"question": "Q", "context": "I", "answer": "7"})"});
}

TEST_F(Layouts, SystemPromptsAndHistory) {
  expect_all_read_as("[system:S][user:P][assistant:R][user:Q][assistant:A]",
                     {R"({"system": "S", "history": [["P", "R"]], "instruction": "Q", "output": "A"})",
                      R"({"system_prompt": "S", "messages": ["P", "R", "Q", "A"]})",
                      R"({"system": [{"type": "text", "text": "S"}], "turns": [["P", "R"], ["Q", "A"]]})",
                      R"({"system": "S", "conversations": [{"from": "system", "value": "S"}, ["P", "R", "Q", "A"]]})"});
}

TEST_F(Layouts, ToolsAndTheirCalls) {
  expect_all_read_as(
      R"((tool dim)[user:Q][assistant:dim{"to": 2}][tool:R])",
      {R"({"tools": [{"type": "function", "function": {"name": "dim"}}], "messages": [{"role": "user", "content": "Q"},
           {"role": "assistant", "tool_calls": [{"function": {"name": "dim", "arguments": "{\"to\": 2}"}}]},
           {"role": "tool", "content": "R"}]})",
       R"({"tools": "[{\"name\": \"dim\"}]", "conversations": [{"from": "human", "value": "Q"},
           {"from": "function_call", "value": "{\"name\": \"dim\", \"arguments\": {\"to\": 2}}"},
           {"from": "observation", "value": "R"}]})",
       R"({"functions": [{"name": "dim"}], "messages": [{"role": "user", "content": "Q"},
           {"role": "assistant", "content": null, "function_call": {"name": "dim", "arguments": {"to": 2}}},
           {"role": "function", "name": "dim", "content": "R"}]})",
       R"({"tools": {"name": "dim"}, "messages": [{"role": "user", "content": "Q"},
           {"role": "assistant", "content": [{"type": "tool_use", "name": "dim", "input": {"to": 2}}]},
           {"role": "user", "content": [{"type": "tool_result", "content": "R"}]}]})"});
  expect_all_read_as("(tool dim)[user:Q]",
                     {R"({"question": [[{"role": "user", "content": "Q"}]], "function": [{"name": "dim"}]})"});
}

TEST_F(Layouts, WhatIsLeftOutIsNamedOnce) {
  const std::pair<std::string, const char*> cases[] = {
      {R"({"prompt": "Q", "chosen": "A", "rejected": "No"})", R"(line 1: the field "rejected")"},
      {R"({"text": "T", "abstract": "Lamps of the north"})", R"(the field "abstract")"},
      {R"({"instruction": "Q", "verdict": "Yes"})", R"(the field "verdict")"},
      {R"({"role": "user", "content": "Q"})", R"(the field "role")"},
      {R"({"source": "The lamps of the north are all lit", "target": "T"})", R"(the field "source")"},
      {R"({"prompt": {"text": "Q", "aside": "Lamps of the north"}})", R"(the field "aside")"},
      {R"({"prompt": "Q", "instances": [{"output": "A", "aside": "Lamps of the north"}]})", R"(the field "aside")"},
      {R"({"messages": [{"role": "user", "content": "Q", "aside": "Lamps of the north"}]})", R"(the field "aside")"},
      {R"({"messages": [{"role": "user", "content": [{"type": "image_url"}, "Q"]}]})", R"(type "image_url")"},
      {R"({"messages": [{"role": "narrator", "content": "Q"}]})", R"(the role "narrator")"}};
  for (const auto& [record, named] : cases) {
    text_of("a.jsonl", repeated(record + "\n", 3));
    EXPECT_THAT(warnings_, HasSubstr(named));
    EXPECT_EQ(std::ranges::count(warnings_, '\n'), 1) << warnings_;
  }
}

TEST_F(Layouts, ATemplateThatDropsSomethingIsNamed) {
  use_template("{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}");
  EXPECT_EQ(text_of("a.jsonl", R"({"prompt": "Q", "tools": [{"name": "dim"}]})"), "Q");
  EXPECT_THAT(warnings_, HasSubstr("leaves out tools"));
  EXPECT_EQ(text_of("a.jsonl", R"({"prompt": "Q", "system": "Be brief."})"), "Q");
  EXPECT_THAT(warnings_, HasSubstr(R"(leaves out turns of the role "system")"));
  text_of("a.jsonl", R"({"messages": [{"role": "assistant", "content": "A", "reasoning": "Why"}]})");
  EXPECT_THAT(warnings_, HasSubstr("leaves out the reasoning"));
}

TEST_F(Layouts, ABadRecordNamesItsLine) {
  EXPECT_THAT(text_of("a.jsonl", "\"a\"\n\n{\"id\": 1}"),
              HasSubstr(R"(line 3: the record holds no text or chat in "id")"));
  EXPECT_THAT(text_of("a.jsonl", "\"a\"\n{\"messages\": [3]}"), HasSubstr("a.jsonl, line 2: turn 1 has no role"));
  EXPECT_THAT(text_of("a.jsonl", R"({"messages": [{"role": "user", "said": "Q"}]})"), HasSubstr("has no content"));
  EXPECT_THAT(text_of("a.jsonl", R"({"messages": [)" + repeated(R"("a",)", 70'000) + R"("a"]})"),
              HasSubstr("more than 65536 turns"));
  EXPECT_THAT(text_of("a.jsonl", R"({"prompt": "Q", "tools": "[dim"})"),
              HasSubstr("line 1: the tools: not valid JSON"));
}

TEST_F(Layouts, RandomRecordsAreReadOrRefusedWithTheirFile) {
  const char* keys[] = {"text",    "code",       "test_list", "messages", "tools",   "system",  "history",   "question",
                        "answer",  "instances",  "input",     "query",    "choices", "gold",    "answerKey", "role",
                        "content", "tool_calls", "type",      "data",     "chosen",  "endings", "function"};
  const char* leaves[] = {"1", "null", R"("")", R"("a")", R"("user")", R"("tool_call")", R"("text")", R"("[{}]")"};
  const auto value = [&](const auto& self, int depth) -> std::string {
    const auto kind = depth == 0 ? 0 : depth > 3 ? 2 : random_() % 3;
    if (kind == 2) return leaves[random_() % std::size(leaves)];
    std::string items;
    for (auto count = random_() % 4 + (depth == 0 ? 2 : 0); count > 0; --count) {
      if (kind == 0) items += fmt::format("\"{}\":", keys[random_() % std::size(keys)]);
      items += self(self, depth + 1) + (count > 1 ? "," : "");
    }
    return kind == 0 ? "{" + items + "}" : "[" + items + "]";
  };
  TextReader reader(folder_.path());
  ::testing::internal::CaptureStderr();
  const auto refused_or_read = ::testing::ContainsRegex("a.jsonl|no error");
  for (int trial = 0; trial < 500; ++trial) {
    const std::string text = value(value, 0);
    const fs::path path = file("a.jsonl", text);
    EXPECT_THAT(error_of([&] { reader.read_start(path); }), refused_or_read) << text;
    EXPECT_THAT(error_of([&] { read_task_file(path); }), refused_or_read) << text;
  }
  ::testing::internal::GetCapturedStderr();
}

}  // namespace
}  // namespace bitsmith::testing
