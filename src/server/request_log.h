#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "server/reply_writer.h"

namespace bitsmith {

// Each level adds to the one before: server errors, refusals and ignored fields, all requests, health and metrics.
enum class LogLevel { kCritical, kError, kWarning, kInfo, kDebug };

struct LogOptions {
  LogLevel level = LogLevel::kInfo;
  std::function<void(std::string_view)> write;  // by default to standard error
};

struct RequestWork {
  ReplyUsage usage;
  int64_t prefilled_tokens = 0, decoded_tokens = 0;
  double prefill_seconds = 0, decode_seconds = 0;
  std::optional<StopCause> stop;
};

// One line a request, with nothing of its prompt or answer. Safe from any thread.
class RequestLog {
 public:
  explicit RequestLog(LogOptions options) : options_(std::move(options)) {}

  // `request` is the method and the path.
  void add(std::string_view request, int status, std::string_view cause, double seconds = 0,
           const RequestWork& work = {});
  // Says once that each of these is ignored.
  void ignore(const std::vector<std::string>& names);

 private:
  void write(LogLevel level, std::string_view line);

  const LogOptions options_;
  std::mutex mutex_;
  std::set<std::string> ignored_;
  int64_t dropped_ = 0;
};

// An exchange that adds its line to the log when it ends, however it does.
class LoggedExchange final : public Exchange {
 public:
  LoggedExchange(const HttpRequest& request, std::shared_ptr<Exchange> exchange, RequestLog& log);
  ~LoggedExchange() override;

  void add_header(std::string name, std::string value) override {
    inner_->add_header(std::move(name), std::move(value));
  }
  void send_event(std::string_view name, std::string data) override { inner_->send_event(name, std::move(data)); }
  void on_silence(std::function<void()> action) override { inner_->on_silence(std::move(action)); }
  int ended_with() const override { return inner_->ended_with(); }
  void respond(HttpResponse response) override;
  // `response` is the error in the client's protocol.
  void refuse(const ApiError& error, HttpResponse response);

  RequestWork& work() { return work_; }

 private:
  void add_line(int status, std::string_view cause);

  const std::shared_ptr<Exchange> inner_;
  RequestLog& log_;
  const std::string request_;
  const double started_at_;
  RequestWork work_;
  bool logged_ = false;
};

}  // namespace bitsmith
