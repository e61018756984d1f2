#include "server/engine_thread.h"

#include <utility>

#include "base/log.h"
#include "base/system.h"

namespace bitsmith {

EngineThread::EngineThread(Engine& engine, int64_t capacity)
    : engine_(engine), capacity_(capacity), thread_([this] { run(); }) {}

EngineThread::~EngineThread() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

bool EngineThread::full() const { return statistics().unfinished >= capacity_; }

bool EngineThread::submit(Request request, std::unique_ptr<Listener> listener) {
  engine_.check(request);
  const std::lock_guard lock(mutex_);
  if (statistics_.unfinished >= capacity_) return false;
  listener->on_accepted();
  submitted_.push_back({std::move(request), std::move(listener), monotonic_seconds()});
  ++statistics_.unfinished;
  wake_.notify_one();
  return true;
}

EngineStatistics EngineThread::statistics() const {
  const std::lock_guard lock(mutex_);
  return statistics_;
}

void EngineThread::run() {
  while (take_submitted()) {
    try {
      step();
    } catch (const std::exception& error) {
      warn("{} requests failed: {}", jobs_.size(), error.what());
      for (const auto& [id, job] : std::exchange(jobs_, {})) {
        engine_.cancel(id);
        count_ended(&EngineStatistics::failed);
        job.listener->on_failure(error.what());
      }
    }
  }
}

bool EngineThread::take_submitted() {
  std::unique_lock lock(mutex_);
  wake_.wait(lock, [&] { return stopping_ || !submitted_.empty() || !jobs_.empty(); });
  for (Job& job : submitted_) {
    const RequestId id = engine_.add(std::move(job.request));
    jobs_.emplace(id, std::move(job));
  }
  submitted_.clear();
  return !stopping_;
}

void EngineThread::step() {
  std::erase_if(jobs_, [&](const auto& entry) {
    if (!entry.second.listener->abandoned()) return false;
    engine_.cancel(entry.first);
    count_ended(&EngineStatistics::cancelled);
    return true;
  });
  for (const Event& event : engine_.step()) {
    const Job& job = jobs_.at(event.id);
    record(event, job);
    if (job.listener->on_event(event) && !event.finish) continue;
    engine_.cancel(event.id);
    count_ended(&EngineStatistics::finished);
    jobs_.extract(event.id).mapped().listener->on_finished();
  }
  const std::lock_guard lock(mutex_);
  statistics_.load = engine_.load();
}

void EngineThread::record(const Event& event, const Job& job) {
  if (event.token == kNoToken) return;
  const std::lock_guard lock(mutex_);
  ++statistics_.generated_tokens;
  if (event.usage.generated_tokens > 1) return;
  statistics_.prompt_tokens += event.usage.prompt_tokens;
  statistics_.cached_tokens += event.usage.cached_tokens;
  statistics_.first_token_seconds += monotonic_seconds() - job.submitted_at;
  ++statistics_.first_tokens;
}

void EngineThread::count_ended(int64_t EngineStatistics::* counter) {
  const std::lock_guard lock(mutex_);
  ++(statistics_.*counter);
  --statistics_.unfinished;
  statistics_.load = engine_.load();
}

}  // namespace bitsmith
