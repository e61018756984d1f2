#include "base/thread_pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/system.h"
#include "base/types.h"

namespace bitsmith {

namespace {

// Long enough to bridge the serial work between two steps of a token, short enough to leave an idle machine idle.
constexpr std::chrono::microseconds kSpinTime{200};

struct RunningTask {
  const void* pool = nullptr;
  int worker = 0, width = 1;
};
thread_local RunningTask running_task;

void relax_cpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Spins on a condition for a while, then sleeps until woken.
class Waiter {
 public:
  template <class Ready>
  void wait(const Ready& ready) {
    if (ready()) return;
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    do {
      for (int i = 0; i < 64; ++i) {
        if (ready()) return;
        relax_cpu();
      }
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock lock(mutex_);
    ++sleepers_;
    woken_.wait(lock, ready);
    --sleepers_;
  }

  void wake() {
    if (sleepers_ == 0) return;
    const std::lock_guard lock(mutex_);
    woken_.notify_all();
  }

 private:
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable woken_;
};

// A loop ends when its tasks do, not when every worker has seen it, so a descheduled worker delays nobody.
// The plain members are read only after a claim, while the loop cannot end.
struct alignas(64) SharedLoop {
  std::atomic<int64_t> unclaimed = 0, unfinished = 0;
  const FunctionRef<void(int64_t, int)>* task = nullptr;
  int64_t count = 0;
  int width = 1;
  std::atomic<bool> failed = false;
  std::exception_ptr error;
};

// Only the tasks of a loop's last round leave threads over.
int width_of_task(int64_t index, int64_t count, int width) {
  const int64_t last_round = count % width;
  return index < count - last_round ? 1 : static_cast<int>(ceil_div(width, last_round));
}

class TaskScope {
 public:
  explicit TaskScope(RunningTask task) : outer_(std::exchange(running_task, task)) {}
  TaskScope(const TaskScope&) = delete;
  TaskScope& operator=(const TaskScope&) = delete;
  ~TaskScope() { running_task = outer_; }

 private:
  RunningTask outer_;
};

}  // namespace

struct ThreadPool::State {
  explicit State(int count) : size(count), inner(count) {}

  const int size;
  LoopRunner runner;
  SharedLoop outer;
  std::vector<SharedLoop> inner;  // one that each worker may start inside a task
  alignas(64) std::atomic<int> open_inner_loops = 0;
  std::atomic<bool> stopping = false;

  alignas(64) Waiter idle_workers;
  Waiter waiting_callers;
  std::mutex one_caller;
  std::vector<std::thread> threads;

  void run_tasks(SharedLoop& loop, int worker) {
    while (loop.unclaimed > 0) {
      const int64_t left = loop.unclaimed--;
      if (left <= 0) return;
      if (left == 1 && &loop != &outer) --open_inner_loops;
      try {
        const TaskScope scope({this, worker, width_of_task(loop.count - left, loop.count, loop.width)});
        if (!loop.failed) (*loop.task)(loop.count - left, worker);
      } catch (...) {
        if (!loop.failed.exchange(true)) loop.error = std::current_exception();
      }
      if (--loop.unfinished == 0) waiting_callers.wake();
    }
  }

  void help_inner_loops(int worker) {
    for (int next = 1; next < size && open_inner_loops > 0; ++next) run_tasks(inner[(worker + next) % size], worker);
  }

  void work(int worker) {
    while (!stopping) {
      idle_workers.wait([this] { return outer.unclaimed > 0 || open_inner_loops > 0 || stopping; });
      run_tasks(outer, worker);
      help_inner_loops(worker);
    }
  }

  // A worker in the middle of a task takes up no other, since that could overwrite its scratch.
  void share(SharedLoop& loop, int64_t count, const FunctionRef<void(int64_t, int)>& task, int worker, int width) {
    const bool is_outer = &loop == &outer;
    loop.task = &task;
    loop.count = count;
    loop.width = width;
    loop.unfinished = count;
    loop.unclaimed = count;
    if (!is_outer) {
      ++open_inner_loops;
      waiting_callers.wake();
    }
    idle_workers.wake();
    run_tasks(loop, worker);
    while (loop.unfinished > 0) {
      waiting_callers.wait([&] { return loop.unfinished == 0 || (is_outer && open_inner_loops > 0); });
      if (is_outer) help_inner_loops(worker);
    }
    if (loop.failed.exchange(false)) std::rethrow_exception(std::exchange(loop.error, nullptr));
  }

  ~State() {
    stopping = true;
    idle_workers.wake();
    for (std::thread& thread : threads) thread.join();
  }
};

ThreadPool::ThreadPool(int threads) : ThreadPool(threads, nullptr) {}

ThreadPool::ThreadPool(int threads, LoopRunner runner) {
  if (threads < 0 || threads > kMaxThreads) {
    fail(ErrorKind::kUsage, "--threads is {}; give a number from 1 to {}", threads, kMaxThreads);
  }
  state_ = std::make_unique<State>(threads == 0 ? usable_cores() : threads);
  state_->runner = std::move(runner);
  for (int worker = 1; worker < size() && !state_->runner; ++worker) {
    state_->threads.emplace_back([state = state_.get(), worker] { state->work(worker); });
  }
}

ThreadPool::~ThreadPool() = default;

int ThreadPool::size() const { return state_->size; }

int ThreadPool::width() const { return running_task.pool == state_.get() ? running_task.width : size(); }

void ThreadPool::parallel_for(int64_t count, FunctionRef<void(int64_t, int)> task) {
  State& state = *state_;
  const bool nested = running_task.pool == &state;
  const int worker = nested ? running_task.worker : 0;
  // A lone task is not marked as one, so that loops inside it still spread over the pool.
  if (count > 1 && state.runner) {
    state.runner(count, [&, threads = width()](int64_t index) {
      const TaskScope scope({&state, 0, width_of_task(index, count, threads)});
      task(index, 0);
    });
  } else if (count > 1 && !nested) {
    const std::lock_guard lock(state.one_caller);
    state.share(state.outer, count, task, 0, state.size);
  } else if (count > 1 && state.outer.unfinished < state.size && state.inner[worker].unfinished == 0) {
    state.share(state.inner[worker], count, task, worker, width());
  } else {
    for (int64_t index = 0; index < count; ++index) task(index, worker);
  }
}

}  // namespace bitsmith
