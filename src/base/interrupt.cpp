#include "base/interrupt.h"

#include <utility>

#include "base/error.h"
#include "base/file.h"

namespace bitsmith {

namespace {
thread_local std::function<bool()> interrupt_requested;
}

InterruptScope::InterruptScope(std::function<bool()> requested)
    : outer_(std::exchange(interrupt_requested, std::move(requested))) {}

InterruptScope::~InterruptScope() { interrupt_requested = std::move(outer_); }

void check_interrupt() {
  check_mapped_files();
  if (interrupt_requested && interrupt_requested()) throw Error(ErrorKind::kInterrupted, "interrupted");
}

}  // namespace bitsmith
