#include "grammar/time_limit.h"

#include "base/error.h"
#include "base/system.h"

namespace bitsmith {

namespace {

constexpr unsigned kChecksBetweenClocks = 1024;
thread_local TimeLimit* current_limit = nullptr;

}  // namespace

TimeLimit::TimeLimit(const char* task, const std::atomic<bool>* abandoned)
    : task_(task), abandoned_(abandoned), deadline_(thread_cpu_seconds() + kMaxGrammarSeconds) {
  current_limit = this;
}

TimeLimit::~TimeLimit() { current_limit = nullptr; }

void TimeLimit::check() {
  TimeLimit* limit = current_limit;
  if (limit == nullptr) return;
  const bool abandoned = limit->abandoned_ != nullptr && limit->abandoned_->load(std::memory_order_relaxed);
  if (abandoned || (++limit->calls_ % kChecksBetweenClocks == 0 && thread_cpu_seconds() > limit->deadline_)) {
    fail(ErrorKind::kInput, "the schema takes over {} seconds to {}; simplify it", kMaxGrammarSeconds, limit->task_);
  }
}

}  // namespace bitsmith
