#include "eval/evaluation.h"

#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include "base/json.h"
#include "corpus/text_reader.h"
#include "eval/eval_input.h"
#include "eval/evaluation_report.h"
#include "eval/text_overlap.h"
#include "store/result_cache.h"
#include "support/errors.h"
#include "support/files.h"
#include "synth/synth.h"

namespace bitsmith {
namespace {

using testing::error_of;
using ::testing::HasSubstr;
using ::testing::Not;

class EvaluationTest : public ::testing::Test {
 protected:
  NamedModel make_model(const std::string& name, uint64_t seed = 0) {
    synthesize_from_file(testing::test_data("configs/qwen3.json"), folder_ / name,
                         {.layers = 1, .seed = seed, .overwrite = true}, pool_);
    return {name, folder_ / name};
  }
  std::string file(std::string_view name, std::string_view contents) {
    write_file(folder_ / name, contents);
    return (folder_ / name).string();
  }
  std::string digits(std::string_view name, int count) {
    std::string text;
    while (count-- > 0) text += static_cast<char>('0' + random_() % 10);
    return file(name, text);
  }
  Evaluation run(const std::vector<NamedModel>& models, const std::vector<std::string>& files,
                 const EvalSettings& settings, int64_t max_tokens = kAllTokens) {
    TextReader reader(teacher_.path);
    EvalInput input;
    for (const std::string& name : files)
      input.add_text(name, reader.read_start(name, max_tokens), settings.context, {});
    return evaluate(*backend_, teacher_, ModelFiles(teacher_.path), models, input, settings);
  }

  testing::TempFolder folder_;
  ThreadPool pool_{2};
  std::unique_ptr<Backend> backend_ = make_backend("cpu", pool_);
  std::mt19937 random_{4};
  NamedModel teacher_ = make_model("teacher");
};

TEST_F(EvaluationTest, AModelAgainstItselfHasNoKl) {
  const Evaluation result =
      run({teacher_, make_model("other", 1)}, {digits("a.txt", 70), digits("b.txt", 200)}, {32}, 100);
  EXPECT_EQ(result.files[0].scored_tokens, 2 * 15);
  EXPECT_EQ(result.files[1].scored_tokens, 3 * 15);
  const std::vector<TextScores>& scores = result.all_text.value().scores;
  EXPECT_EQ(scores[1].kl.mean, 0);
  EXPECT_EQ(scores[1].top1_agreement.mean, 1);
  EXPECT_GT(scores[2].kl.mean, 0.01);
  EXPECT_NEAR(5 * scores[2].kl.mean, 2 * result.files[0].scores[2].kl.mean + 3 * result.files[1].scores[2].kl.mean,
              1e-9);
  EXPECT_THAT(evaluation_text(result), HasSubstr("positions 16 to 30"));
}

TEST_F(EvaluationTest, LongWindowsGoThroughInChunksAndOnDisk) {
  const NamedModel other = make_model("other", 1);
  const std::vector<std::string> files{digits("a.txt", 1200)};
  EvalSettings settings{1200};
  const double whole = run({other}, files, settings).files[0].scores[1].kl.mean;
  settings.sweep = {.chunk_rows = 100, .max_memory = 0};
  EXPECT_NEAR(run({other}, files, settings).files[0].scores[1].kl.mean, whole, 1e-5 * whole);
}

TEST_F(EvaluationTest, TheSavedPassServesOnlyTheSameTeacherAndText) {
  const NamedModel other = make_model("other", 1);
  const std::vector<std::string> files{digits("a.txt", 64)};
  const EvalSettings settings{.context = 32, .cache_folders = {folder_ / "cache"}};
  const Evaluation first = run({other}, files, settings);
  const Evaluation second = run({other}, files, settings);
  EXPECT_FALSE(first.teacher_cached);
  EXPECT_TRUE(second.teacher_cached);
  EXPECT_EQ(first.files[0].scores[1].window_kl, second.files[0].scores[1].window_kl);

  for (const fs::path& entry : fs::directory_iterator(settings.cache_folders[0]))
    File(entry, File::Open::kUpdate).write_at(40, "damage", 6);
  EXPECT_FALSE(run({other}, files, settings).teacher_cached);
  digits("a.txt", 64);
  EXPECT_FALSE(run({other}, files, settings).teacher_cached);
  make_model("teacher", 2);
  EXPECT_FALSE(run({other}, files, settings).teacher_cached);
}

TEST_F(EvaluationTest, AFullCacheDropsTheLeastRecentlyUsed) {
  const ResultCache cache(folder_ / "cache", 2500);
  cache.save_bytes("a", std::string(1000, 'a'));
  cache.save_bytes("b", std::string(1000, 'b'));
  EXPECT_TRUE(cache.load_bytes("a"));
  cache.save_bytes("c", std::string(1000, 'c'));
  EXPECT_EQ(cache.load_bytes("a"), std::string(1000, 'a'));
  EXPECT_FALSE(cache.load_bytes("b"));
}

TEST_F(EvaluationTest, OtherTokenIdsAreRefused) {
  const NamedModel other = make_model("other");
  std::string tokenizer = read_file(other.path / "tokenizer.json", kMaxJsonFileBytes);
  for (size_t at = 0; (at = tokenizer.find("im_start", at)) != std::string::npos;) tokenizer.replace(at, 2, "my");
  write_file(other.path / "tokenizer.json", tokenizer);
  EXPECT_THAT(error_of([&] { run({other}, {digits("a.txt", 600)}, {}); }), HasSubstr("id 257"));
}

TEST_F(EvaluationTest, TooLittleTextIsRefused) {
  EXPECT_THAT(error_of([&] { run({teacher_}, {digits("a.txt", 20)}, {}); }), HasSubstr("a.txt has 20 tokens"));
}

TEST(TextOverlap, CountsTheTokensOfLongRunsAlone) {
  Sequence window(102);
  std::iota(window.begin(), window.end(), 0);
  Passages passages;
  passages.add(window, 51);
  const auto share = [&](const std::vector<Sequence>& seen) { return share_also_in(passages, 1, seen); };
  EXPECT_EQ(share({window}), 1);
  EXPECT_EQ(share({{&window[10], &window[41]}}), 0);
  EXPECT_EQ(share({{&window[10], &window[45]}, {&window[30], &window[70]}}), 0.6);
}

TEST_F(EvaluationTest, NamesStayTextInTheChartAndTheCard) {
  const Evaluation result = run({{"<b>|x", teacher_.path}}, {digits("a.txt", 32)}, {32});
  EXPECT_THAT(evaluation_chart(result), HasSubstr("&lt;b&gt;|x"));
  EXPECT_THAT(evaluation_chart(result), Not(HasSubstr("nan")));
  EXPECT_THAT(evaluation_markdown(result), HasSubstr(R"(| \<b\>\|x |)"));
}

}  // namespace
}  // namespace bitsmith
