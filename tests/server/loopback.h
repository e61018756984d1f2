#pragma once

#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "server/server.h"

namespace bitsmith::testing {

struct ReceivedResponse {
  int status = 0;  // 0: the connection closed without one
  std::string head, body;

  // The data of each server-sent event.
  std::vector<std::string> events() const;
};

// A blocking HTTP client on loopback, which can also send what no real client would.
class LoopbackClient {
 public:
  explicit LoopbackClient(int port);
  ~LoopbackClient();
  LoopbackClient(const LoopbackClient&) = delete;
  LoopbackClient& operator=(const LoopbackClient&) = delete;

  static std::string format(std::string_view path, std::string_view body, std::string_view headers = "");
  void send(std::string_view bytes) const;
  ReceivedResponse receive();
  // A POST, or a GET if the body is empty.
  ReceivedResponse call(std::string_view path, std::string_view body = "", std::string_view headers = "");

 private:
  bool fill();
  std::string take(size_t bytes);
  std::string take_through(std::string_view end);

  int socket_;
  std::string input_;
};

// The real server, with the tiny hybrid model, on a free port and a thread of its own.
class RunningServer {
 public:
  explicit RunningServer(ServerOptions options = {});
  ~RunningServer() { stop(); }

  int port() { return server_.http().port(); }
  void stop();
  ReceivedResponse call(std::string_view path, std::string_view body = "", std::string_view headers = "") {
    return LoopbackClient(port()).call(path, body, headers);
  }
  int64_t metric(std::string_view name);
  // False if the metric has not reached the value after half a minute.
  bool wait_for(std::string_view name, int64_t value);

 private:
  Server server_;
  std::thread thread_;
};

ServedModel tiny_served_model();

}  // namespace bitsmith::testing
