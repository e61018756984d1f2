#include "store/step_folder.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <random>

#include "support/files.h"

namespace bitsmith::testing {
namespace {

TEST(StepFolder, AnyChangedOrLostByteOfTheRecordOrTheFilesGivesNoState) {
  const TempFolder work;
  ThreadPool pool(2);
  const StepFolder step(work / "step", "key", pool);
  std::mt19937 random(3);
  for (int trial = 0; trial < 40; ++trial) {
    step.clear();
    write_file(step.path() / "data", std::string(1 + random() % 600'000, 'x'));
    write_file(step.path() / "stray", "half");
    const Json state = {{"trial", trial}, {"checksums", Json::array({step.checksum_of("data")})}};
    step.save(state);
    ASSERT_EQ(step.load(), state);
    EXPECT_FALSE(fs::exists(step.path() / "stray"));

    const File file(trial % 2 == 0 ? step.path() / "data" : work / "step.saved", File::Open::kUpdate);
    const auto place = static_cast<int64_t>(random() % file.size());
    if (trial % 4 < 2) {
      file.write_at(place, "~", 1);
    } else {
      file.resize(place);
    }
    EXPECT_TRUE(step.load().is_null()) << trial;
    EXPECT_TRUE(fs::is_empty(step.path()));
  }
}

}  // namespace
}  // namespace bitsmith::testing
