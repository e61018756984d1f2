#include "job/written_text.h"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "corpus/calibration_text.h"
#include "support/files.h"
#include "synth/synth.h"

namespace bitsmith::testing {
namespace {

class WrittenText : public ::testing::Test {
 protected:
  WrittenText() { synthesize_from_file(test_data("configs/qwen3.json"), model_, {.layers = 1}, pool_); }

  std::vector<Sequence> write(int batch, int threads, const StepFolder& saved = StepFolder()) {
    ThreadPool pool(threads);
    const std::string_view prompts[] = {"a", "b"};
    return write_text({model_, model_, 250, 8, batch}, prompts, saved, *make_backend("cpu", pool));
  }

  TempFolder folder_;
  ThreadPool pool_{2};
  fs::path model_ = folder_ / "model";
};

TEST_F(WrittenText, HasTheLengthAskedForWhateverTheBatchAndThreads) {
  const std::vector<Sequence> texts = write(16, 2);
  EXPECT_EQ(token_count(texts), 250);
  EXPECT_NE(texts[0], texts[2]);
  EXPECT_EQ(write(1, 1), texts);
}

TEST_F(WrittenText, TakesUpTheRepliesThatWereSaved) {
  const StepFolder saved(folder_ / "text", "key", pool_);
  saved.clear();
  const std::vector<Sequence> fresh = write(4, 1);
  Sequence reply = fresh[1];
  std::ranges::fill(std::span(reply).last(3), 'x');
  saved.save({{"replies", std::vector<Sequence>{{}, reply}}});
  const std::vector<Sequence> texts = write(4, 1, saved);
  EXPECT_EQ(texts[0], fresh[0]);
  EXPECT_EQ(texts[1].back(), 'x');
}

TEST(Prompts, NoneOfCalibrationIsAlsoOneOfEvaluation) {
  for (const std::string_view prompt : calibration_prompts()) {
    EXPECT_EQ(std::ranges::count(evaluation_prompts(), prompt), 0) << prompt;
  }
}

}  // namespace
}  // namespace bitsmith::testing
