#pragma once

#include <cstdint>
#include <memory>

#include "base/function_ref.h"

namespace bitsmith {

// Does all arithmetic. The caller works too, so a pool of one starts no thread.
class ThreadPool {
 public:
  static constexpr int kMaxThreads = 1024;

  // 0 means the cores that the process may use.
  explicit ThreadPool(int threads = 0);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int size() const;

  // Calls task(index, worker) for each index below `count`, handed out in order as workers come free.
  // `worker` is below size(). Inside a task it runs inline. The first exception is rethrown here.
  void parallel_for(int64_t count, FunctionRef<void(int64_t, int)> task);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace bitsmith
