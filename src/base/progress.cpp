#include "base/progress.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "base/interrupt.h"
#include "base/log.h"
#include "base/system.h"
#include "base/units.h"

namespace bitsmith {

Progress::Progress(std::string label, int64_t total, int64_t already_done)
    : label_(std::move(label)),
      total_(std::max<int64_t>(total, 1)),
      done_(already_done),
      already_done_(already_done),
      on_terminal_(is_terminal(STDERR_FILENO)),
      start_(monotonic_seconds()),
      last_shown_(start_) {}

Progress::~Progress() {
  if (on_terminal_) show_status_line("");
}

void Progress::advance(int64_t amount) {
  check_interrupt();
  const std::lock_guard lock(mutex_);
  done_ = std::min(done_ + amount, total_);
  const double now = monotonic_seconds();
  if (now - last_shown_ < (on_terminal_ ? 0.1 : 10) || done_ <= already_done_) return;
  last_shown_ = now;

  const double share = static_cast<double>(done_) / static_cast<double>(total_);
  const double left = (now - start_) * static_cast<double>(total_ - done_) / static_cast<double>(done_ - already_done_);
  const std::string figures = fmt::format("{:.0f}%, {} left", 100 * share, format_duration(left));
  if (on_terminal_) {
    constexpr int kWidth = 24;
    const std::string filled(static_cast<size_t>(share * kWidth), '#');
    show_status_line(fmt::format("{} [{:<{}}] {}", label_, filled, kWidth, figures));
  } else {
    note("{}: {}", label_, figures);
  }
}

}  // namespace bitsmith
