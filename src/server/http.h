#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// HTTP without the model, and without Boost in any header.
namespace bitsmith {

struct HttpRequest {
  std::string method, path, body;  // the path has no query
  std::string authorization, origin;
};

struct HttpResponse {
  int status = 200;
  std::string body;
  std::string content_type = "application/json";
};

// The way back to one client. Safe from any thread, and it never waits. Calls after the end do nothing.
class Exchange {
 public:
  virtual ~Exchange() = default;

  // Before the response starts.
  virtual void add_header(std::string name, std::string value) = 0;
  // Ends the exchange. If a stream has started, the body becomes its last event.
  virtual void respond(HttpResponse response) = 0;
  // One server-sent event of one line. The first starts a stream with status 200.
  virtual void send_event(std::string data) = 0;
  // The client has left, or the server has stopped waiting for the answer.
  virtual bool abandoned() const = 0;
};

struct HttpHandlers {
  // POST requests arrive on worker threads. Other methods arrive on the network thread, and must be quick.
  std::function<void(const HttpRequest&, const std::shared_ptr<Exchange>&)> handle;
  // The body for an error that the HTTP layer finds itself.
  std::function<HttpResponse(int status, std::string_view message)> error;
  // Sees the status of every response, on the network thread.
  std::function<void(int status)> count;
};

struct HttpOptions {
  std::string host = "127.0.0.1";
  int port = 8080;  // 0 takes a free one
  int64_t max_body_bytes = 8'000'000;
  int max_connections = 256;
  double idle_seconds = 60;  // to send a whole request, or to take what has been written
  double grace_seconds = 5;  // that running requests get after stop()
  bool stop_on_signal = false;
};

class HttpServer {
 public:
  // Binds and listens.
  HttpServer(const HttpOptions& options, HttpHandlers handlers);
  ~HttpServer();

  int port() const;
  bool on_loopback() const;
  // Serves on this thread until stop(), SIGTERM or SIGINT. No exchange may outlive the server.
  void run();
  // Safe from any thread.
  void stop();

 private:
  struct State;
  class Connection;
  std::unique_ptr<State> state_;
};

}  // namespace bitsmith
