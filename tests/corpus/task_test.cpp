#include "corpus/corpus_fixture.h"
#include "corpus/task_file.h"

namespace bitsmith::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class Tasks : public CorpusTest {
 protected:
  std::vector<TaskItem> items(std::string_view name, std::string_view contents) {
    return read_task_file(file(name, contents));
  }
  std::string refusal(std::string_view name, std::string_view contents) {
    return error_of([&] { items(name, contents); });
  }
};

TEST_F(Tasks, ArcAndPiqa) {
  const TaskItem item{"Question: Why?\nAnswer:", {"a", "b"}, 1};
  EXPECT_EQ(items("a.txt", R"({"query": "Question: Why?", "choices": ["a", "b"], "gold": 1}
{"question": "Why?", "choices": {"text": ["a", "b"], "label": ["1", "2"]}, "answerKey": "2"}
{"question": {"stem": "Why?", "choices": [{"text": "a", "label": "A"}, {"text": "b", "label": "B"}]}, "answerKey": "B"}
{"goal": "Why?", "sol1": "a", "sol2": "b", "label": 1})"),
            std::vector(4, item));
  EXPECT_THAT(items("a.csv", "goal,sol1,sol2,label\nWhy?,a,b,1\n"), ElementsAre(item));
}

TEST_F(Tasks, HellaSwag) {
  const TaskItem item{"Lamps: Trim it. Then. Él lit", {"a b", " b", "c [", "d"}, 2};
  EXPECT_THAT(items("a.gz", gzipped(R"({"activity_label": "Lamps", "ctx_a": "[header] Trim it. Then [title]",
      "ctx_b": "él LIT", "endings": [" a [step] b ", "[x] b", "c [", "d"], "label": "2"})")),
              ElementsAre(item));
  EXPECT_THAT(items("a.txt", "Lamps: Trim it. Then. Él lit\r\n2\r\na b\r\n b\r\nc [\r\nd\r\n\r\n"), ElementsAre(item));
}

TEST_F(Tasks, Mmlu) {
  const TaskItem item{
      "The following are multiple choice questions (with answers) about lamp lore.\n\nHow many, then?\n"
      "A. 1\nB. 2\nC. 3\nD. 4\nAnswer:",
      {"A", "B", "C", "D"},
      3};
  EXPECT_THAT(
      items(
          "a.jsonl",
          R"({"question": "How many, then? ", "subject": "lamp_lore", "choices": ["1", "2", "3", "4"], "answer": 3})"),
      ElementsAre(item));
  for (const char* name : {"lamp_lore_test.csv", "lamp_lore_val.txt"}) {
    EXPECT_THAT(items(name, "\"How many, then?\",1,2,3,4,D\n"), ElementsAre(item));
  }
  EXPECT_THAT(items("a.csv", "Question,A,B,C,D,Answer,Subject\n\"How many, then?\",1,2,3,4,D,lamp_lore"),
              ElementsAre(item));
}

TEST_F(Tasks, WinograndeVariesTheContext) {
  EXPECT_THAT(items("a.jsonl", R"({"sentence": "So _ went out.", "option1": "Ann", "option2": "it", "answer": "2"})"),
              ElementsAre(TaskItem{"", {"So Ann", "So it"}, 1, "went out."}));
}

TEST_F(Tasks, ATableMayBeSavedAsATextTableMay) {
  const TaskItem item{"Question: Why?\nAnswer:", {"a", "b"}, 1};
  for (const char* table :
       {"sep=;\r\ngoal;sol1;sol2;label\r\nWhy?;a;b;1\r\n", "```csv\ngoal, sol1, sol2, label\nWhy?, a, b, 1E+00\n```\n",
        "My tasks\n\nGoal\tSol1\tSOL2\tLabel\n\nWhy?\ta\tb\t1\n",
        "\xEF\xBB\xBFMy tasks,,,\n,,,\n goal , sol1,sol2,label\nWhy?,a,b,1\n,,,\n"}) {
    EXPECT_THAT(items("a.csv", table), ElementsAre(item)) << table;
  }
}

TEST_F(Tasks, ABadItemNamesItsLineAndCause) {
  EXPECT_THAT(refusal("a.txt", "He\n2\na\n"), HasSubstr("3 of its 6 lines"));
  EXPECT_THAT(refusal("a.jsonl", R"({"query": "q", "choices": ["a", "b"], "gold": 2})"),
              HasSubstr("line 1: the right answer is none"));
  EXPECT_THAT(refusal("a.jsonl", R"({"goal": "g", "sol1": "a", "sol2": "b", "label": -1})"),
              HasSubstr("use the validation split"));
  EXPECT_THAT(refusal("a.jsonl", R"({"text": "q"})"), HasSubstr("line 1: not an item of"));
}

}  // namespace
}  // namespace bitsmith::testing
