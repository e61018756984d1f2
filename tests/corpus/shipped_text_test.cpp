#include "corpus/shipped_text.h"

#include <gmock/gmock.h>

#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "base/sha256.h"
#include "base/strings.h"
#include "corpus/calibration_text.h"
#include "corpus/shipped_pieces.h"
#include "support/files.h"
#include "synth/synth.h"

namespace bitsmith::testing {
namespace {

class ShippedText : public ::testing::Test {
 protected:
  TextReader reader_with(const std::string& chat_template) {
    ThreadPool pool(1);
    synthesize_from_file(test_data("configs/qwen3.json"), folder_ / "model", {.layers = 1, .overwrite = true}, pool);
    write_file(folder_ / "model/chat_template.jinja", chat_template);
    return TextReader(folder_ / "model");
  }

  TempFolder folder_;
};

const std::string kTurns = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}";

TEST(ShippedPieces, TheEvaluationTextChangesOnlyWithItsVersion) {
  Sha256 hash;
  for (const ShippedPiece& piece : shipped_pieces()) {
    if (piece.use == "evaluation") hash.add(piece.kind).add(piece.text);
  }
  EXPECT_EQ(std::pair(kEvaluationTextVersion, hash.finish().substr(0, 16)),
            std::pair(1, std::string("6176ce226f53b1d6")));
}

TEST_F(ShippedText, AnyFirstTokensHaveEachKindInItsShare) {
  TextReader reader = reader_with(kTurns);
  const std::vector<Sequence> text = sample_shipped_calibration(reader, 88'000, 200);
  std::map<std::string_view, int64_t> given;
  int64_t total = 0, checked = 10'000;
  for (const Sequence& piece : text) {
    ASSERT_LE(piece.size(), 200U);
    total += std::ssize(piece);
    const std::string bytes = reader.tokenizer().decode(piece);
    for (const ShippedPiece& source : shipped_pieces()) {
      if ((source.kind != "law" && source.kind != "code") || !contains(source.text, bytes)) continue;
      EXPECT_EQ(source.use, "calibration");
      given[source.kind] += std::ssize(piece);
      break;
    }
    if (total < checked) continue;
    EXPECT_NEAR(given["law"], total / 22.0, 250);
    EXPECT_NEAR(given["code"], 4 * total / 22.0, 1000);
    checked *= 2;
  }
  EXPECT_GE(total, 88'000);
  EXPECT_EQ(std::set(text.begin(), text.end()).size(), text.size());
}

TEST_F(ShippedText, APreambleCountsOnceAndWhatATemplateDropsIsKept) {
  const std::string preamble = "Every chat starts with these words, which are always the same.";
  for (const std::string& turns : {kTurns, "{% if tools %}{{ raise_exception('no tools') }}{% endif %}" + kTurns}) {
    TextReader reader = reader_with("<|im_start|>system\n" + preamble + "<|im_end|>\n" + turns);
    std::string all;
    for (const Sequence& piece : sample_shipped_calibration(reader, 1 << 30, 1 << 20))
      all += reader.tokenizer().decode(piece);
    ASSERT_TRUE(contains(all, preamble));
    EXPECT_EQ(all.find(preamble), all.rfind(preamble));
    for (const ShippedPiece& piece : shipped_pieces()) {
      if (piece.use != "calibration" || (piece.kind != "agents" && piece.kind != "thinking")) continue;
      const Json messages = parse_json(piece.text, piece.name)["messages"];
      EXPECT_TRUE(contains(all, messages.back().value("reasoning_content", ""))) << piece.name;
      for (const Json& message : messages) {
        for (const Json& call : member_or_null(message, "tool_calls")) {
          EXPECT_TRUE(contains(all, dump_json(call["function"]["arguments"]))) << piece.name;
        }
      }
    }
  }
}

TEST_F(ShippedText, ASampleOfTheEvaluationTextIsPartOfTheWholeAndHasEveryKind) {
  TextReader reader = reader_with(kTurns);
  const auto whole = shipped_evaluation_windows(reader, 512, kAllTokens),
             sample = shipped_evaluation_windows(reader, 512, 8192);
  ASSERT_EQ(sample.size(), 10U);
  size_t windows = 0;
  for (size_t k = 0; k < sample.size(); ++k) {
    windows += sample[k].windows.size();
    EXPECT_THAT(sample[k].windows, ::testing::IsSubsetOf(whole[k].windows));
  }
  EXPECT_EQ(windows, 16U);
  EXPECT_EQ(shipped_evaluation_windows(reader, 100'000, kAllTokens).at(0).name, "all kinds");
}

}  // namespace
}  // namespace bitsmith::testing
