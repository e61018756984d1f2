#include "report/model_card.h"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "support/files.h"

namespace bitsmith {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

std::string card_for(const std::string& source, bool from_hub, const fs::path& folder) {
  const Json report = parse_json(R"({"bytes": 1000, "bits_per_weight": 4.5,
      "classes": {"mlp": {"bits": 4, "group_size": 128, "parameters": 2000, "relative_rms": 0.089}}})",
                                 "report");
  const std::string command[] = {"bitsmith", "quantize", "it's $HOME"};
  return render_model_card({source, from_hub, folder, command, report});
}

TEST(ModelCard, HasFrontMatterTheRecipeAndAQuotedCommand) {
  const testing::TempFolder source;
  write_file(source / "README.md",
             "---\r\nlicense: mit\r\ntags:\r\n- old\r\nlanguage:\r\n- en\r\n---\r\nlicense: no\r\n");
  const std::string card = card_for("org/name", true, source.path());
  EXPECT_THAT(card, ::testing::StartsWith("---\nlibrary_name: mlx\n"));
  EXPECT_THAT(card, HasSubstr("base_model: \"org/name\"\n"));
  EXPECT_THAT(card, HasSubstr("license: mit\nlanguage:\n- en\n---\n"));
  EXPECT_THAT(card, HasSubstr("| mlp | 2,000 | 4 | 128 |"));
  EXPECT_THAT(card, HasSubstr(R"(bitsmith quantize 'it'\''s $HOME')"));
  EXPECT_THAT(card_for("mine", false, source.path()), Not(HasSubstr("base_model")));
}

TEST(ModelCard, AnEvaluationReplacesOnlyTheEarlierOne) {
  const testing::TempFolder model;
  write_file(model / "README.md", "My words.\n");
  write_card_evaluation(model.path(), "first");
  write_file(model / "README.md", read_file(model / "README.md", 1000) + "More words.\n");
  write_card_evaluation(model.path(), "second");
  const std::string card = read_file(model / "README.md", 1000);
  EXPECT_THAT(card, ::testing::MatchesRegex("My words.*second.*More words.\n"));
  EXPECT_THAT(card, Not(HasSubstr("first")));
}

}  // namespace
}  // namespace bitsmith
