#include "checkpoint/work_folder.h"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "support/files.h"

namespace bitsmith {
namespace {

TEST(WorkFolder, AnInputErrorDiscardsOnlyTheStepsThatThisRunBegan) {
  const testing::TempFolder temp;
  const Inputs inputs;
  ThreadPool pool(1);
  const auto open = [&] { return WorkFolder(temp / "out", {{temp / "out"}}, inputs, pool); };
  open().step("earlier", "key").save({{"layers", 1}});
  {
    WorkFolder work = open();
    work.step("earlier", "key");
    work.step("new", "key").save({{"layers", 1}});
    work.discard_steps(0);
  }
  WorkFolder work = open();
  EXPECT_FALSE(work.step("earlier", "key").load().is_null());
  EXPECT_TRUE(work.step("new", "key").load().is_null());
}

}  // namespace
}  // namespace bitsmith
