#pragma once

#include <atomic>

namespace bitsmith {

// For compiling a request's schemas, and for each token's mask.
inline constexpr double kMaxGrammarSeconds = 5;

// Bounds this thread's processor time while it lives. The work must call check() often.
class TimeLimit {
 public:
  // `task` completes "the schema takes over 5 seconds to". The work also ends once `abandoned` is set.
  explicit TimeLimit(const char* task, const std::atomic<bool>* abandoned = nullptr);
  ~TimeLimit();
  TimeLimit(const TimeLimit&) = delete;
  TimeLimit& operator=(const TimeLimit&) = delete;

  // Throws an ErrorKind::kInput past the limit. Most calls only count.
  static void check();

 private:
  const char* task_;
  const std::atomic<bool>* abandoned_;
  double deadline_;
  unsigned calls_ = 0;
};

}  // namespace bitsmith
