#include "base/thread_pool.h"

#include <gtest/gtest.h>

#include <atomic>
#include <thread>
#include <vector>

#include "support/errors.h"

namespace bitsmith::testing {
namespace {

TEST(ThreadPool, RunsEveryTaskOnceInJobAfterJob) {
  ThreadPool pool(4);
  for (int count = 0; count < 200; ++count) {
    std::vector<int> runs(count), tasks_of_worker(pool.size());
    pool.parallel_for(count, [&](int64_t index, int worker) {
      ++runs[index];
      ++tasks_of_worker.at(worker);
    });
    ASSERT_EQ(runs, std::vector<int>(count, 1));
  }
}

TEST(ThreadPool, ALoopInsideATaskRunsInlineAsTheSameWorker) {
  ThreadPool pool(3);
  std::atomic<int> inline_runs = 0;
  pool.parallel_for(6, [&](int64_t, int outer) {
    const auto thread = std::this_thread::get_id();
    pool.parallel_for(
        5, [&](int64_t, int inner) { inline_runs += inner == outer && std::this_thread::get_id() == thread ? 1 : 0; });
  });
  EXPECT_EQ(inline_runs, 30);
}

TEST(ThreadPool, RethrowsATasksErrorAndKeepsWorking) {
  ThreadPool pool(3);
  const auto failing = [](int64_t index, int) {
    if (index == 17) fail(ErrorKind::kInput, "task {}", index);
  };
  EXPECT_EQ(error_of([&] { pool.parallel_for(50, failing); }), "task 17");
  std::atomic<int> runs = 0;
  pool.parallel_for(50, [&](int64_t, int) { ++runs; });
  EXPECT_EQ(runs, 50);
}

TEST(ThreadPool, CallersOnSeveralThreadsTakeTurns) {
  ThreadPool pool(2);
  std::atomic<int> runs = 0;
  const auto call = [&] {
    for (int i = 0; i < 100; ++i) pool.parallel_for(4, [&](int64_t, int) { ++runs; });
  };
  std::thread other(call);
  call();
  other.join();
  EXPECT_EQ(runs, 800);
}

}  // namespace
}  // namespace bitsmith::testing
