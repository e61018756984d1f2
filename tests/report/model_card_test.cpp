#include "report/model_card.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "support/files.h"

namespace bitsmith {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

std::string card_for(const Json& origin, const fs::path& folder) {
  Json provenance = parse_json(R"({"bitsmith": "1", "command": ["bitsmith", "quantize", "it's $HOME"],
      "running_memory": {"context": 4096, "bytes": 3000},
      "report": {"bytes": 1000, "bits_per_weight": 4.5, "classes": {"mlp": {"bits": 4, "parameters": 2000, "bytes": 1200,
        "widths": [{"bits": 4, "group_size": 128, "parameters": 1500}, {"bits": 6, "group_size": 32, "parameters": 500}]}}}})",
                               "provenance");
  provenance.update(origin);
  return render_model_card(provenance, folder);
}

TEST(ModelCard, HasFrontMatterTrueBitsAndAQuotedCommand) {
  const testing::TempFolder source;
  write_file(source / "README.md",
             "---\r\nlicense: mit\r\ntags:\r\n- old\r\nlanguage:\r\n- en\r\n---\r\nlicense: no\r\n");
  const std::string card = card_for({{"source", "org/name"}, {"source_revision", "abc"}}, source.path());
  EXPECT_THAT(card, ::testing::StartsWith("---\nlibrary_name: mlx\n"));
  EXPECT_THAT(card, HasSubstr("- old\nbase_model: \"org/name\"\n"));
  EXPECT_THAT(card, HasSubstr("license: mit\nlanguage:\n- en\n---\n"));
  EXPECT_THAT(card, HasSubstr("| mlp | 2,000 | 4.80 | 4/128 (75%), 6/32 (25%) |"));
  EXPECT_THAT(card, HasSubstr(R"(bitsmith quantize 'it'\''s $HOME')"));
  EXPECT_THAT(card_for({{"source", "mine"}}, source.path()), Not(HasSubstr("base_model")));
}

TEST(ModelCard, HostileFrontMatterIsLeftOut) {
  std::string bomb = "a0: &a0 [x, x]\n";
  for (int i = 1; i < 30; ++i) bomb += fmt::format("a{0}: &a{0} [*a{1}, *a{1}, *a{1}, *a{1}]\n", i, i - 1);
  const testing::TempFolder source;
  const auto card_after = [&](const std::string& yaml) {
    write_file(source / "README.md", "---\nlicense: mit\n" + yaml + "\n---\n");
    return card_for({{"source", "mine"}}, source.path());
  };
  EXPECT_THAT(card_after(bomb), HasSubstr("license: mit\n"));
  for (const std::string& yaml :
       {bomb + "datasets: *a29", std::string("tags: &loop [*loop]"), "a: " + std::string(50'000, '['),
        "a: " + std::string(2'000'000, 'b'), std::string("a: 'never closed\n\nb: [")}) {
    EXPECT_THAT(card_after(yaml), Not(HasSubstr("license: mit"))) << yaml.substr(0, 30);
  }
}

TEST(ModelCard, AnEvaluationReplacesOnlyTheEarlierOne) {
  const std::string first = with_evaluation("My words.\n", {.scores = {{}}, .tables = "old figures"});
  const std::string card = with_evaluation(first + "More words.\n", {.scores = {{}}, .tables = "second"});
  EXPECT_THAT(card, ::testing::MatchesRegex("My words.*second.*More words.\n"));
  EXPECT_THAT(card, Not(HasSubstr("old figures")));
}

}  // namespace
}  // namespace bitsmith
