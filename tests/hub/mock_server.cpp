#include "hub/mock_server.h"

#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <utility>

#include "base/error.h"

namespace bitsmith::testing {

namespace {

std::string text_between(const std::string& text, const std::string& before, const char* after) {
  const size_t at = text.find(before);
  if (at == std::string::npos) return {};
  const size_t begin = at + before.size();
  return text.substr(begin, text.find(after, begin) - begin);
}

}  // namespace

MockServer::MockServer(std::function<MockReply(const MockRequest&)> answer)
    : answer_(std::move(answer)), socket_(socket(AF_INET, SOCK_STREAM, 0)) {
  std::signal(SIGPIPE, SIG_IGN);
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t length = sizeof(address);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  BITSMITH_CHECK(bind(socket_, generic, length) == 0 && listen(socket_, 16) == 0);
  BITSMITH_CHECK(getsockname(socket_, generic, &length) == 0);
  url_ = fmt::format("http://127.0.0.1:{}", ntohs(address.sin_port));
  thread_ = std::thread([this] {
    while (true) {
      pollfd waiting{socket_, POLLIN, 0};
      const bool called = poll(&waiting, 1, 5) > 0;
      const std::lock_guard lock(mutex_);
      if (stopping_) return;
      if (!called) continue;
      const int client = accept(socket_, nullptr, nullptr);
      if (!hanging_up_) serve(client);
      close(client);
    }
  });
}

void MockServer::serve(int client) {
  std::string head;
  char block[4096];
  while (!head.ends_with("\r\n\r\n")) {
    const ssize_t count = read(client, block, sizeof(block));
    if (count <= 0) return;
    head.append(block, count);
  }
  requests_.push_back({text_between(head, "GET ", " "), text_between(head, "Authorization: ", "\r"),
                       text_between(head, "Range: bytes=", "\r")});
  const MockReply reply = answer_(requests_.back());
  const std::string text =
      fmt::format("HTTP/1.1 {} Mock\r\nConnection: close\r\nContent-Length: {}\r\n{}\r\n{}", reply.status,
                  reply.body.size(), reply.headers, reply.body.substr(0, reply.cut_after));
  for (size_t sent = 0; sent < text.size();) {
    const ssize_t count = write(client, text.data() + sent, text.size() - sent);
    if (count <= 0) return;
    sent += count;
  }
}

std::vector<MockRequest> MockServer::take_requests(const std::string& part) {
  const std::lock_guard lock(mutex_);
  std::erase_if(requests_, [&](const MockRequest& request) { return request.path.find(part) == std::string::npos; });
  return std::exchange(requests_, {});
}

void MockServer::hang_up() {
  const std::lock_guard lock(mutex_);
  hanging_up_ = true;
}

void MockServer::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  thread_.join();
  close(socket_);
}

}  // namespace bitsmith::testing
