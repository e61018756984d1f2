#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <thread>
#include <vector>

#include "engine/engine.h"

namespace bitsmith {

// Receives one request's events on the engine's thread. It must never wait.
class Listener {
 public:
  virtual ~Listener() = default;
  // Called by submit(), before any event.
  virtual void on_accepted() = 0;
  // False asks for no more.
  virtual bool on_event(const Event& event) = 0;
  // After the last event, once the request's place in the queue is free for the client's next one.
  virtual void on_finished() = 0;
  virtual void on_failure(std::string_view message) = 0;
  // Asked before each step.
  virtual bool abandoned() const = 0;
};

struct EngineStatistics {
  int64_t unfinished = 0;  // running or waiting
  EngineLoad load;
  int64_t finished = 0, cancelled = 0, failed = 0;
  int64_t prompt_tokens = 0, cached_tokens = 0, generated_tokens = 0;
  int64_t first_tokens = 0;
  double first_token_seconds = 0;  // summed, from submit()
};

// Steps an engine on a thread of its own, behind a bounded queue. Every method is safe from any thread.
class EngineThread {
 public:
  // `capacity` counts running and waiting requests.
  EngineThread(Engine& engine, int64_t capacity);
  // Waits for the current step, and drops the requests that are left.
  ~EngineThread();

  bool full() const;
  // False if there is no room. Throws what Engine::check throws.
  bool submit(Request request, std::unique_ptr<Listener> listener);
  EngineStatistics statistics() const;

 private:
  struct Job {
    Request request;
    std::unique_ptr<Listener> listener;
    double submitted_at;
  };

  void run();
  bool take_submitted();
  void step();
  void record(const Event& event, const Job& job);
  void count_ended(int64_t EngineStatistics::* counter);

  Engine& engine_;
  const int64_t capacity_;
  std::map<RequestId, Job> jobs_;  // the engine thread's own

  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<Job> submitted_;
  EngineStatistics statistics_;
  bool stopping_ = false;

  std::thread thread_;
};

}  // namespace bitsmith
