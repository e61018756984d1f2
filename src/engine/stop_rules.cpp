#include "engine/stop_rules.h"

#include <algorithm>

#include "base/error.h"
#include "base/utf8.h"

namespace bitsmith {

void check_stop_strings(const std::vector<std::string>& stops) {
  if (std::ssize(stops) > kMaxStopStrings) {
    fail(ErrorKind::kInput, "stop has {} strings; the limit is {}", stops.size(), kMaxStopStrings);
  }
  for (const std::string& stop : stops) {
    if (stop.empty() || std::ssize(stop) > kMaxStopStringBytes || !is_valid_utf8(stop)) {
      fail(ErrorKind::kInput, "stop has a string of {} bytes; give 1 to {} bytes of UTF-8", stop.size(),
           kMaxStopStringBytes);
    }
  }
}

std::string StopStrings::add(std::string_view text) {
  if (found()) return {};
  held_ += text;
  size_t certain = held_.size();
  for (const std::string& stop : stops_) {
    if (const size_t place = held_.find(stop); place < certain) {
      certain = place;
      found_ = stop;
    }
  }
  const auto begins_stop = [&](size_t start) {
    const std::string_view tail = std::string_view(held_).substr(start);
    return std::ranges::any_of(stops_, [&](const std::string& stop) { return stop.starts_with(tail); });
  };
  if (!found()) {
    certain = 0;
    while (certain < held_.size() && !begins_stop(certain)) ++certain;
  }
  std::string released = held_.substr(0, certain);
  held_.erase(0, found() ? held_.size() : certain);
  return released;
}

std::optional<Token> ThinkingBudget::forced_token() {
  if (to_force_.empty() && open_ && spent_ >= limit_.max_tokens) {
    to_force_.assign(limit_.closing.rbegin(), limit_.closing.rend());
    open_ = false;
  }
  if (to_force_.empty()) return std::nullopt;
  return to_force_.back();
}

void ThinkingBudget::add(Token token) {
  if (!to_force_.empty()) {
    to_force_.pop_back();
  } else if (open_) {
    open_ = token != limit_.close;
    ++spent_;
  } else {
    const std::vector<Token>& before = limit_.before_open;
    open_ = matched_ == before.size() && token == limit_.open;
    if (matched_ == before.size() || token != before[matched_]) matched_ = 0;
    if (matched_ < before.size() && token == before[matched_]) ++matched_;
  }
}

}  // namespace bitsmith
