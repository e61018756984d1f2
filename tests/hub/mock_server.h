#pragma once

#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace bitsmith::testing {

struct MockRequest {
  std::string path, authorization, range;
};

struct MockReply {
  int status = 200;
  std::string body = {};
  std::string headers = {};              // whole lines
  size_t cut_after = std::string::npos;  // bytes of the body, then the connection closes
};

// An HTTP server on a free loopback port. It answers one request at a time.
class MockServer {
 public:
  explicit MockServer(std::function<MockReply(const MockRequest&)> answer);
  ~MockServer() { stop(); }

  const std::string& url() const { return url_; }
  // The requests since the last call whose path holds `part`.
  std::vector<MockRequest> take_requests(const std::string& part = {});
  // From now on connections are accepted and dropped. The port stays ours.
  void hang_up();

 private:
  void stop();
  void serve(int client);

  std::function<MockReply(const MockRequest&)> answer_;
  int socket_;
  std::string url_;
  std::mutex mutex_;
  std::vector<MockRequest> requests_;
  bool hanging_up_ = false, stopping_ = false;
  std::thread thread_;
};

}  // namespace bitsmith::testing
