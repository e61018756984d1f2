#include "store/step_folder.h"

#include <gtest/gtest.h>

#include <array>
#include <nlohmann/json.hpp>
#include <random>

#include "store/saved_rows.h"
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

TEST(LayerSaver, SavesSmallRowsAfterEveryLayerAndLargeOnesAtMostATwentiethOfTheTime) {
  for (const int64_t rows : {8, 9000}) {
    const TempFolder work;
    ThreadPool pool(1);
    const StepFolder step(work / "step", "key", pool);
    step.clear();
    RowStore store(rows, 1024, INT64_MAX, {});
    RowBuffer values(rows, 1024), spare;
    const std::array stores{&store};
    const auto save = [&](LayerSaver& saver, int layers) {
      std::fill_n(values[0], rows * 1024, static_cast<float>(layers));
      store.write(0, values);
      if (saver.is_due()) saver.save(layers, Json::object(), stores);
    };
    const auto saved_layers = [&] {
      const Json state = step.load();
      load_layer(step, state, stores);
      EXPECT_EQ(store.read(rows - 1, 1, spare)[0][0], state["layers"].get<float>());
      return state["layers"].get<int>();
    };
    Team alone;
    LayerSaver first(step, "test", alone), resumed(step, "test", alone);
    save(first, 1);
    if (first.is_due()) first.save(2, Json::object(), stores);
    EXPECT_EQ(step.load()["layers"], rows == 8 ? 2 : 1);
    save(resumed, 3);
    EXPECT_EQ(saved_layers(), 3);
    EXPECT_EQ(files_in(step.path()).size(), 1);
  }
}

}  // namespace
}  // namespace bitsmith::testing
