#pragma once

#include <functional>

// Lets an embedding program, such as Python, stop long work.
namespace bitsmith {

// While it lives, check_interrupt() on this thread asks `requested`.
class InterruptScope {
 public:
  explicit InterruptScope(std::function<bool()> requested);
  ~InterruptScope();
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;

 private:
  std::function<bool()> outer_;
};

// Throws an Error of kind kInterrupted if a stop was requested, and what check_mapped_files() throws. Progress::advance
// calls it.
void check_interrupt();

}  // namespace bitsmith
