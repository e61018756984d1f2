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

namespace bitsmith {

namespace {

// Long enough to bridge the serial work between two steps of a token, short enough to leave an idle machine idle.
constexpr std::chrono::microseconds kSpinTime{200};

struct RunningTask {
  const void* pool = nullptr;
  int worker = 0;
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

}  // namespace

struct ThreadPool::State {
  // A job ends when its tasks do, not when every worker has seen it, so a descheduled worker delays nobody.
  // `task` and `count` are read only after a claim, while the job cannot end.
  alignas(64) std::atomic<int64_t> unclaimed = 0;
  std::atomic<int64_t> unfinished = 0;
  const FunctionRef<void(int64_t, int)>* task = nullptr;
  int64_t count = 0;
  std::atomic<bool> failed = false;
  std::atomic<bool> stopping = false;
  std::exception_ptr error;

  alignas(64) Waiter idle_workers;
  Waiter waiting_caller;
  std::mutex one_caller;
  std::vector<std::thread> threads;

  void run_tasks(int worker) {
    const RunningTask outer = std::exchange(running_task, {this, worker});
    int64_t left = unclaimed.load();
    while (left > 0) {
      if (!unclaimed.compare_exchange_weak(left, left - 1)) continue;
      try {
        if (!failed) (*task)(count - left, worker);
      } catch (...) {
        if (!failed.exchange(true)) error = std::current_exception();
      }
      if (--unfinished == 0) waiting_caller.wake();
      left = unclaimed.load();
    }
    running_task = outer;
  }

  void work(int worker) {
    while (!stopping) {
      idle_workers.wait([this] { return unclaimed > 0 || stopping; });
      run_tasks(worker);
    }
  }

  ~State() {
    stopping = true;
    idle_workers.wake();
    for (std::thread& thread : threads) thread.join();
  }
};

ThreadPool::ThreadPool(int threads) : state_(std::make_unique<State>()) {
  if (threads < 0 || threads > kMaxThreads) {
    fail(ErrorKind::kUsage, "--threads is {}; give a number from 1 to {}", threads, kMaxThreads);
  }
  if (threads == 0) threads = usable_cores();
  for (int worker = 1; worker < threads; ++worker) {
    state_->threads.emplace_back([state = state_.get(), worker] { state->work(worker); });
  }
}

ThreadPool::~ThreadPool() = default;

int ThreadPool::size() const { return static_cast<int>(state_->threads.size()) + 1; }

void ThreadPool::parallel_for(int64_t count, FunctionRef<void(int64_t, int)> task) {
  State& state = *state_;
  const bool nested = running_task.pool == &state;
  // A lone task is not marked as one, so that loops inside it still spread over the pool.
  if (nested || count <= 1) {
    for (int64_t index = 0; index < count; ++index) task(index, nested ? running_task.worker : 0);
    return;
  }
  const std::lock_guard lock(state.one_caller);
  state.task = &task;
  state.count = count;
  state.unfinished = count;
  state.unclaimed = count;
  state.idle_workers.wake();
  state.run_tasks(0);
  state.waiting_caller.wait([&state] { return state.unfinished == 0; });
  if (state.failed) {
    state.failed = false;
    std::rethrow_exception(std::exchange(state.error, nullptr));
  }
}

}  // namespace bitsmith
