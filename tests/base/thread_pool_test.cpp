#include "base/thread_pool.h"

#include <gtest/gtest.h>

#include <atomic>
#include <latch>
#include <numeric>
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

TEST(ThreadPool, LoopsInsideTasksRunOnceAndNoWorkerIsInTwoPlaces) {
  ThreadPool pool(4);
  for (int count = 2; count < 60; ++count) {
    std::vector<int> runs(count % 7 * 5 * 3), tasks_of_worker(pool.size());
    pool.parallel_for(count % 7, [&](int64_t first, int) {
      pool.parallel_for(5, [&](int64_t second, int) {
        pool.parallel_for(3, [&](int64_t third, int worker) {
          ++runs[(first * 5 + second) * 3 + third];
          ++tasks_of_worker.at(worker);
        });
      });
    });
    ASSERT_EQ(runs, std::vector<int>(runs.size(), 1));
    ASSERT_EQ(std::accumulate(tasks_of_worker.begin(), tasks_of_worker.end(), 0), std::ssize(runs));
  }
}

TEST(ThreadPool, IdleWorkersJoinALoopInsideATaskAndItsErrorComesOut) {
  ThreadPool pool(3);
  // Each waits for the other, so one thread alone would never end.
  std::latch both(2);
  const auto outer = [&](int64_t index, int) {
    if (index == 0) return;
    EXPECT_EQ(pool.width(), 2);
    pool.parallel_for(2, [&](int64_t inner, int) {
      both.arrive_and_wait();
      if (inner == 1) fail(ErrorKind::kInput, "inner task");
    });
  };
  EXPECT_EQ(error_of([&] { pool.parallel_for(2, outer); }), "inner task");
  EXPECT_EQ(pool.width(), 3);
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
