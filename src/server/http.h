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
  std::string method, path, body;                    // the path has no query
  std::string authorization, api_key, origin, host;  // api_key is x-api-key
};

struct HttpResponse {
  int status = 200;
  std::string body;
  std::string content_type = "application/json";
  std::string event = {};  // its name as the last event of a stream
};

// An error that the HTTP layer finds itself.
struct HttpFault {
  int status;
  std::string_view message;
  std::string_view path;  // empty if the request did not get that far
  bool handled;           // the handler has seen the request
  bool streaming;
};

// As nginx logs a request whose client left.
inline constexpr int kStatusClientLeft = 499;

// The way back to one client. Safe from any thread, and it never waits. Calls after the end do nothing.
class Exchange {
 public:
  virtual ~Exchange() = default;

  // Before the response starts.
  virtual void add_header(std::string name, std::string value) = 0;
  // Ends the exchange. If a stream has started, the body becomes its last event.
  virtual void respond(HttpResponse response) = 0;
  // One server-sent event of one line, with a name unless that is empty. The first starts a stream with status 200.
  virtual void send_event(std::string_view name, std::string data) = 0;
  // A stream that has long been silent is sent a comment, and then this is called, on the network thread.
  virtual void on_silence(std::function<void()> action) = 0;
  // 0 until the end; then the status, or kStatusClientLeft. The server may end an exchange itself when it stops.
  virtual int ended_with() const = 0;
};

struct HttpHandlers {
  // POST requests arrive on worker threads. Other methods arrive on the network thread, and must be quick.
  std::function<void(const HttpRequest&, const std::shared_ptr<Exchange>&)> handle;
  std::function<HttpResponse(const HttpFault&)> error;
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
  double keep_alive_seconds = 10;  // a stream is never silent for much longer
};

class HttpServer {
 public:
  // Binds and listens.
  HttpServer(const HttpOptions& options, HttpHandlers handlers);
  ~HttpServer();

  int port() const;
  bool on_loopback() const;
  // Runs slow work for a request on threads of its own, so that the workers stay free. Safe from a worker.
  void run_aside(std::function<void()> work);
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
