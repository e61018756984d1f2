#include "server/request_log.h"

#include <fmt/format.h>
#include <poll.h>
#include <unistd.h>

#include <ctime>
#include <utility>

#include "base/log.h"
#include "base/system.h"
#include "base/utf8.h"

namespace bitsmith {

namespace {

constexpr size_t kMaxIgnoredNames = 256, kMaxLoggedName = 100, kMaxLoggedCause = 400;

std::string shortened(std::string_view text, size_t bytes) { return repair_utf8(text.substr(0, bytes)); }

// A program that starts the server may read its first line from a pipe and no more. That must not stop the server.
bool standard_error_has_room() {
  pollfd descriptor{STDERR_FILENO, POLLOUT, 0};
  return poll(&descriptor, 1, 0) != 0 && (descriptor.revents & (POLLERR | POLLHUP)) == 0;
}

std::string local_time() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  char text[32];
  return {text, std::strftime(text, sizeof text, "%F %T", localtime_r(&now, &parts))};
}

std::string describe_work(const RequestWork& work) {
  const auto rate = [](int64_t tokens, double seconds) {
    return tokens > 0 && seconds > 0 ? fmt::format(" at {:.1f}/s", static_cast<double>(tokens) / seconds) : "";
  };
  constexpr std::string_view kStops[] = {", end of turn", ", stop string", ", tool calls", ", token limit"};
  return fmt::format(", {} prompt tokens ({} cached){}, {} generated{}{}", work.usage.prompt_tokens,
                     work.usage.cached_tokens, rate(work.prefilled_tokens, work.prefill_seconds),
                     work.usage.generated_tokens, rate(work.decoded_tokens, work.decode_seconds),
                     work.stop ? kStops[static_cast<int>(*work.stop)] : "");
}

}  // namespace

void RequestLog::add(std::string_view request, int status, std::string_view cause, double seconds,
                     const RequestWork& work) {
  const bool is_probe = request.ends_with("/health") || request.ends_with("/metrics");
  const LogLevel level = status >= 500   ? LogLevel::kError
                         : status >= 400 ? LogLevel::kWarning
                         : is_probe      ? LogLevel::kDebug
                                         : LogLevel::kInfo;
  const std::string line = fmt::format("{} {} in {:.2f} s{}{}{}", shortened(request, kMaxLoggedName), status, seconds,
                                       work.usage.prompt_tokens > 0 ? describe_work(work) : "",
                                       cause.empty() ? "" : ": ", shortened(cause, kMaxLoggedCause));
  const std::lock_guard lock(mutex_);
  write(level, line);
}

void RequestLog::ignore(const std::vector<std::string>& names) {
  const std::lock_guard lock(mutex_);
  for (const std::string& name : names) {
    if (ignored_.size() == kMaxIgnoredNames) return;
    const auto [entry, is_new] = ignored_.insert(shortened(name, kMaxLoggedName));
    if (!is_new) continue;
    write(LogLevel::kWarning,
          fmt::format("ignoring {}{}", *entry, ignored_.size() == kMaxIgnoredNames ? "; no more will be named" : ""));
  }
}

void RequestLog::write(LogLevel level, std::string_view line) {
  if (level > options_.level) return;
  if (options_.write) return options_.write(printable(line));
  if (!standard_error_has_room()) {
    ++dropped_;
    return;
  }
  const int64_t dropped = std::exchange(dropped_, 0);
  note("{} {}{}", local_time(), line, dropped > 0 ? fmt::format(" ({} earlier lines found no reader)", dropped) : "");
}

LoggedExchange::LoggedExchange(const HttpRequest& request, std::shared_ptr<Exchange> exchange, RequestLog& log)
    : inner_(std::move(exchange)),
      log_(log),
      request_(request.method + " " + request.path),
      started_at_(monotonic_seconds()) {}

LoggedExchange::~LoggedExchange() { add_line(503, "the server is shutting down"); }

void LoggedExchange::respond(HttpResponse response) {
  add_line(response.status, "");
  inner_->respond(std::move(response));
}

void LoggedExchange::refuse(const ApiError& error, HttpResponse response) {
  add_line(error.status, error.loggable.empty() ? error.what() : error.loggable);
  inner_->respond(std::move(response));
}

void LoggedExchange::add_line(int status, std::string_view cause) {
  if (std::exchange(logged_, true)) return;
  if (const int ended = ended_with(); ended != 0) {
    status = ended;
    cause = ended == kStatusClientLeft ? "the client left, or stopped reading" : "the server is shutting down";
  }
  log_.add(request_, status, cause, monotonic_seconds() - started_at_, work_);
}

}  // namespace bitsmith
