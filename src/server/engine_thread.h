#pragma once

#include <condition_variable>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "engine/engine.h"
#include "server/api_error.h"

namespace bitsmith {

// The engine's requests for one call: `choices` answers to each prompt. They take one place in the queue.
struct Batch {
  Request settings;  // without a prompt
  std::vector<std::vector<Token>> prompts;
  int choices = 1;

  int size() const { return static_cast<int>(prompts.size()) * choices; }
  // The choices of a prompt take the seed, the seed plus one, and so on.
  Request request(int index) const;
};

// Receives one batch's events on the engine's thread. It must never wait.
class Listener {
 public:
  virtual ~Listener() = default;
  // Called by submit(), before any event.
  virtual void on_accepted(const Batch& batch) = 0;
  // False asks for no more of this answer.
  virtual bool on_event(int index, std::span<const Token> prompt, const Event& event) = 0;
  // After the last event, once the batch's place in the queue is free for the client's next one.
  virtual void on_finished() = 0;
  virtual void on_failure(const ApiError& error) = 0;
  // Asked before each step.
  virtual bool abandoned() const = 0;
};

struct EngineStatistics {
  int64_t unfinished = 0;  // answers, running or waiting
  EngineLoad load;
  int64_t finished = 0, cancelled = 0, failed = 0;  // batches
  int64_t prompt_tokens = 0, cached_tokens = 0, generated_tokens = 0;
  int64_t first_tokens = 0;
  double first_token_seconds = 0;  // summed, from submit()
};

// Steps an engine on a thread of its own, behind a bounded queue. Every method is safe from any thread.
class EngineThread {
 public:
  // `capacity` counts running and waiting batches. The engine is given `width` answers of a batch at a time, so that a
  // large one does not hold up those behind it.
  EngineThread(Engine& engine, int64_t capacity, int width);
  // Waits for the current step, and drops the batches that are left.
  ~EngineThread();

  bool full() const;
  // False if there is no room. Throws what Engine::check throws.
  bool submit(Batch batch, std::shared_ptr<Listener> listener);
  EngineStatistics statistics() const;

 private:
  struct Job {
    Batch batch;
    std::shared_ptr<Listener> listener;
    double submitted_at;
    int started = 0, ended = 0;  // answers
  };
  using JobList = std::list<Job>;
  struct Started {
    JobList::iterator job;
    int index;
  };

  void run();
  bool take_submitted();
  void start_answers(JobList::iterator job);
  void step();
  void deliver(const Event& event);
  void record(const Event& event, const Job& job);
  // Gives the listener, to be told.
  std::shared_ptr<Listener> end_job(JobList::iterator job, int64_t EngineStatistics::* counter);
  void fail_job(JobList::iterator job);

  Engine& engine_;
  const int64_t capacity_;
  const int width_;
  JobList jobs_;  // these two are the engine thread's own
  std::map<RequestId, Started> answers_;

  mutable std::mutex mutex_;
  std::condition_variable wake_;
  JobList submitted_;
  EngineStatistics statistics_;
  int64_t queued_ = 0;
  bool stopping_ = false;

  std::thread thread_;
};

}  // namespace bitsmith
