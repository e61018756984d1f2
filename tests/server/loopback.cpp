#include "server/loopback.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/error.h"
#include "support/served_model.h"

namespace bitsmith::testing {

namespace {

ServerOptions on_free_port(ServerOptions options) {
  options.http.port = 0;
  if (!options.log.write) options.log.level = LogLevel::kCritical;
  return options;
}

}  // namespace

std::vector<std::string> ReceivedResponse::events() const {
  std::vector<std::string> data;
  for (size_t start = 0, end = 0; (end = body.find("\n\n", start)) != std::string::npos; start = end + 2) {
    if (body.compare(start, 7, "event: ") == 0) start = body.find('\n', start) + 1;
    if (body.compare(start, 6, "data: ") == 0) data.push_back(body.substr(start + 6, end - start - 6));
  }
  return data;
}

LoopbackClient::LoopbackClient(int port) : socket_(socket(AF_INET, SOCK_STREAM, 0)) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_port = htons(static_cast<uint16_t>(port));
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  const timeval patience{60, 0};
  setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
  BITSMITH_CHECK(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0);
}

LoopbackClient::~LoopbackClient() { close(socket_); }

std::string LoopbackClient::format(std::string_view path, std::string_view body, std::string_view headers) {
  return fmt::format("{} {} HTTP/1.1\r\nHost: localhost\r\n{}Content-Length: {}\r\n\r\n{}",
                     body.empty() ? "GET" : "POST", path, headers, body.size(), body);
}

void LoopbackClient::send(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t sent = ::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent <= 0) return;
    bytes.remove_prefix(sent);
  }
}

bool LoopbackClient::fill() {
  char block[4096];
  const ssize_t count = recv(socket_, block, sizeof(block), 0);
  if (count > 0) input_.append(block, count);
  return count > 0;
}

std::string LoopbackClient::take(size_t bytes) {
  while (input_.size() < bytes && fill()) continue;
  std::string taken = input_.substr(0, bytes);
  input_.erase(0, bytes);
  return taken;
}

std::string LoopbackClient::take_through(std::string_view end) {
  while (input_.find(end) == std::string::npos) {
    if (!fill()) return "";
  }
  return take(input_.find(end) + end.size());
}

ReceivedResponse LoopbackClient::receive() {
  ReceivedResponse response{.head = take_through("\r\n\r\n")};
  if (response.head.empty()) return response;
  response.status = std::stoi(response.head.substr(9));
  if (const size_t length = response.head.find("Content-Length: "); length != std::string::npos) {
    response.body = take(std::stoul(response.head.substr(length + 16)));
  } else if (response.head.find("chunked") != std::string::npos) {
    for (size_t size = 1; size > 0; take(2)) {
      size = std::stoul("0" + take_through("\r\n"), nullptr, 16);
      response.body += take(size);
    }
  }
  return response;
}

ReceivedResponse LoopbackClient::call(std::string_view path, std::string_view body, std::string_view headers) {
  send(format(path, body, headers));
  return receive();
}

ServedModel tiny_served_model() {
  return {"tiny", tiny_hybrid_model().tokenizer, ChatTemplate::load(tiny_hybrid_model().folder)};
}

RunningServer::RunningServer(ServerOptions options)
    : server_(tiny_hybrid_model().model, tiny_served_model(), *tiny_hybrid_model().backend,
              on_free_port(std::move(options))),
      thread_([this] { server_.http().run(); }) {}

void RunningServer::stop() {
  server_.http().stop();
  if (thread_.joinable()) thread_.join();
}

int64_t RunningServer::metric(std::string_view name) {
  const std::string text = call("/metrics").body, label = fmt::format("\nbitsmith_{} ", name);
  BITSMITH_CHECK(text.find(label) != std::string::npos);
  return std::stoll(text.substr(text.find(label) + label.size()));
}

bool RunningServer::wait_for(std::string_view name, int64_t value) {
  for (int attempt = 0; attempt < 15'000; ++attempt) {
    if (metric(name) == value) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return false;
}

}  // namespace bitsmith::testing
