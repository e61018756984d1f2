#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>

#include "base/function_ref.h"

namespace bitsmith {

// Does all arithmetic. The caller works too, so a pool of one starts no thread.
class ThreadPool {
 public:
  static constexpr int kMaxThreads = 1024;
  // Runs one loop, by calling the function with each index below the count.
  using LoopRunner = std::function<void(int64_t, FunctionRef<void(int64_t)>)>;

  // 0 means the cores that the process may use.
  explicit ThreadPool(int threads = 0);
  // For simulations: work is cut up as for this many threads, but none is started, and `runner` gets every loop.
  ThreadPool(int threads, LoopRunner runner);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int size() const;
  // How many threads a loop that starts here can expect: all of them, or inside a task its share of those left over.
  int width() const;

  // Calls task(index, worker) for each index below `count`, handed out in order as workers come free.
  // `worker` is below size(). A loop inside a task is shared with the workers that have nothing else to do.
  // The first exception is rethrown here.
  void parallel_for(int64_t count, FunctionRef<void(int64_t, int)> task);

  // Calls body(row) for every row, in parallel if there is enough work to pay for the hand-off.
  template <class Body>
  void for_each_row(int64_t rows, int64_t cols, const Body& body) {
    const int64_t run = std::max<int64_t>(1, 32'768 / std::max<int64_t>(cols, 1));
    parallel_for((rows + run - 1) / run, [&](int64_t task, int) {
      for (int64_t row = task * run; row < std::min(rows, (task + 1) * run); ++row) body(row);
    });
  }

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace bitsmith
