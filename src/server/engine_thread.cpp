#include "server/engine_thread.h"

#include <utility>

#include "base/system.h"

namespace bitsmith {

Request Batch::request(int index) const {
  Request request = settings;
  request.prompt = prompts[index / choices];
  if (request.sampling.seed) *request.sampling.seed += index % choices;
  return request;
}

EngineThread::EngineThread(Engine& engine, int64_t capacity, int width)
    : engine_(engine), capacity_(capacity), width_(width), thread_([this] { run(); }) {}

EngineThread::~EngineThread() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

bool EngineThread::full() const {
  const std::lock_guard lock(mutex_);
  return queued_ >= capacity_;
}

bool EngineThread::submit(Batch batch, std::shared_ptr<Listener> listener) {
  for (int index = 0; index < batch.size(); index += batch.choices) engine_.check(batch.request(index));
  const std::lock_guard lock(mutex_);
  if (queued_ >= capacity_) return false;
  listener->on_accepted(batch);
  submitted_.push_back({std::move(batch), std::move(listener), monotonic_seconds()});
  statistics_.unfinished += submitted_.back().batch.size();
  ++queued_;
  wake_.notify_one();
  return true;
}

EngineStatistics EngineThread::statistics() const {
  const std::lock_guard lock(mutex_);
  return statistics_;
}

void EngineThread::run() {
  while (take_submitted()) {
    for (auto next = jobs_.begin(); next != jobs_.end();) start_answers(next++);
    try {
      step();
    } catch (const std::exception&) {
      // The engine has dropped every request.
      while (!jobs_.empty()) fail_job(jobs_.begin());
    }
  }
}

bool EngineThread::take_submitted() {
  std::unique_lock lock(mutex_);
  wake_.wait(lock, [&] { return stopping_ || !submitted_.empty() || !jobs_.empty(); });
  jobs_.splice(jobs_.end(), submitted_);
  return !stopping_;
}

void EngineThread::start_answers(JobList::iterator job) {
  if (job->listener->abandoned()) {
    end_job(job, &EngineStatistics::cancelled);
    return;
  }
  try {
    for (; job->started < job->batch.size() && job->started - job->ended < width_; ++job->started) {
      answers_.emplace(engine_.add(job->batch.request(job->started)), Started{job, job->started});
    }
  } catch (const std::exception&) {
    fail_job(job);
  }
}

void EngineThread::step() {
  for (const Event& event : engine_.step()) deliver(event);
  const std::lock_guard lock(mutex_);
  statistics_.load = engine_.load();
}

void EngineThread::deliver(const Event& event) {
  const auto answer = answers_.find(event.id);
  if (answer == answers_.end()) return;  // its batch failed earlier in this step
  const auto [job, index] = answer->second;
  try {
    if (event.error) std::rethrow_exception(event.error);
    record(event, *job);
    if (job->listener->on_event(index, job->batch.prompts[index / job->batch.choices], event) && !event.finish) return;
  } catch (const std::exception&) {
    return fail_job(job);
  }
  engine_.cancel(event.id);
  answers_.erase(answer);
  if (job->ended + 1 < job->batch.size()) {
    const std::lock_guard lock(mutex_);
    ++job->ended;
    --statistics_.unfinished;
    statistics_.load = engine_.load();
    return;
  }
  const std::shared_ptr<Listener> listener = end_job(job, &EngineStatistics::finished);
  try {
    listener->on_finished();
  } catch (const std::exception&) {
    listener->on_failure(current_api_error());
  }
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

std::shared_ptr<Listener> EngineThread::end_job(JobList::iterator job, int64_t EngineStatistics::* counter) {
  std::erase_if(answers_, [&](const auto& answer) {
    if (answer.second.job != job) return false;
    engine_.cancel(answer.first);
    return true;
  });
  std::shared_ptr<Listener> listener = std::move(job->listener);
  const std::lock_guard lock(mutex_);
  ++(statistics_.*counter);
  statistics_.unfinished -= job->batch.size() - job->ended;
  statistics_.load = engine_.load();
  --queued_;
  jobs_.erase(job);
  return listener;
}

// Call it while an exception is being handled.
void EngineThread::fail_job(JobList::iterator job) {
  end_job(job, &EngineStatistics::failed)->on_failure(current_api_error());
}

}  // namespace bitsmith
