#pragma once

#include <cstdint>
#include <mutex>
#include <string>

namespace bitsmith {

// A bar with the time left on a terminal, and an occasional plain line elsewhere.
class Progress {
 public:
  // `already_done` is work from an earlier run, which says nothing about the rate.
  Progress(std::string label, int64_t total, int64_t already_done = 0);
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  // Safe from any thread.
  void advance(int64_t amount = 1);

 private:
  std::mutex mutex_;
  std::string label_;
  int64_t total_, done_, already_done_;
  bool on_terminal_;
  double start_, last_shown_;
};

}  // namespace bitsmith
