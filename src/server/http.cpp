#include "server/http.h"

#include <fmt/format.h>

#include <atomic>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/thread_pool.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <chrono>
#include <csignal>
#include <optional>
#include <set>

#include "base/error.h"

namespace bitsmith {

namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using Tcp = asio::ip::tcp;
using NetError = boost::system::error_code;

constexpr size_t kMaxHeaderBytes = 16'384;
constexpr size_t kMaxUnsentBytes = 16'000'000;  // of a stream that its client reads too slowly
constexpr size_t kReadBytes = 16'384;
constexpr double kLingerSeconds = 2;
constexpr int kRequestWorkers = 2, kSlowWorkers = 8;

void expire_after(asio::steady_timer& timer, double seconds) {
  timer.expires_after(std::chrono::microseconds(static_cast<int64_t>(seconds * 1e6)));
}

std::string format_event(std::string_view name, std::string_view data) {
  return name.empty() ? fmt::format("data: {}\n\n", data) : fmt::format("event: {}\ndata: {}\n\n", name, data);
}

}  // namespace

// Everything here belongs to the network thread, apart from the workers' calls to the handler.
struct HttpServer::State {
  State(HttpOptions http_options, HttpHandlers http_handlers)
      : options(std::move(http_options)), handlers(std::move(http_handlers)) {}

  void listen();
  void accept();
  void stop();
  void forget(const std::shared_ptr<Connection>& connection);

  const HttpOptions options;
  const HttpHandlers handlers;
  asio::io_context io{1};
  Tcp::acceptor acceptor{io};
  Tcp::endpoint endpoint;
  asio::signal_set signals{io};
  asio::steady_timer timer{io};  // the pause after a failed accept, and later the grace period
  std::set<std::shared_ptr<Connection>> connections;
  bool stopping = false;
  asio::thread_pool slow_workers{kSlowWorkers};
  asio::thread_pool workers{kRequestWorkers};
};

class HttpServer::Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(State& server, Tcp::socket socket) : server_(server), socket_(std::move(socket)), timer_(server.io) {
    NetError ignored;
    socket_.set_option(Tcp::no_delay(true), ignored);
    socket_.non_blocking(true, ignored);
  }

  void read_request() {
    phase_ = Phase::kReading;
    headers_.clear();
    path_.clear();
    streaming_ = head_only_ = false;
    parser_.emplace();
    parser_->header_limit(kMaxHeaderBytes);
    parser_->body_limit(static_cast<uint64_t>(server_.options.max_body_bytes));
    set_timer(server_.options.idle_seconds);
    read_more();
  }

  // Answers with an error, and then closes.
  void refuse(int status, std::string_view message) {
    keep_alive_ = false;
    respond(server_.handlers.error({status, message, path_, phase_ == Phase::kAnswering, streaming_}));
  }

  void on_stop(bool grace_is_over) {
    if (phase_ == Phase::kReading) {
      close();
    } else if (grace_is_over && phase_ == Phase::kAnswering) {
      refuse(503, "the server is shutting down");
    }
  }

  void close() {
    if (phase_ == Phase::kClosed) return;
    phase_ = Phase::kClosed;
    end_exchange(kStatusClientLeft);
    NetError ignored;
    socket_.close(ignored);
    timer_.cancel();
    server_.forget(shared_from_this());
  }

 private:
  enum class Phase { kReading, kAnswering, kFlushing, kDraining, kClosed };
  using Flag = std::shared_ptr<std::atomic<int>>;  // as Exchange::ended_with()

  // Carries calls from other threads to the network thread.
  class Link : public Exchange {
   public:
    Link(asio::io_context& io, std::weak_ptr<Connection> connection, Flag ended)
        : io_(io), connection_(std::move(connection)), ended_(std::move(ended)) {}

    void add_header(std::string name, std::string value) override {
      post([line = fmt::format("{}: {}\r\n", name, value)](Connection& to) { to.headers_ += line; });
    }
    void respond(HttpResponse response) override {
      post([response = std::move(response)](Connection& to) { to.respond(response); });
    }
    void send_event(std::string_view name, std::string data) override {
      post([event = format_event(name, data)](Connection& to) { to.send_chunk(event); });
    }
    void on_silence(std::function<void()> action) override {
      post([action = std::move(action)](Connection& to) { to.on_silence_ = action; });
    }
    int ended_with() const override { return *ended_; }

   private:
    void post(std::function<void(Connection&)> action) {
      asio::post(io_, [connection = connection_, ended = ended_, action = std::move(action)] {
        if (const auto target = connection.lock(); target && *ended == 0) action(*target);
      });
    }

    asio::io_context& io_;
    std::weak_ptr<Connection> connection_;
    Flag ended_;
  };

  // Beast returns after the header, and then after each piece of the body.
  void read_more() {
    const bool had_header = parser_->is_header_done();
    http::async_read_some(socket_, input_, *parser_, [self = shared_from_this(), had_header](NetError error, size_t) {
      if (self->phase_ == Phase::kReading) self->on_read(error, had_header);
    });
  }

  void on_read(NetError error, bool had_header) {
    if (!had_header) {
      const std::string target(parser_->get().target());
      path_ = target.substr(0, target.find('?'));
    }
    if (error == http::error::body_limit) {
      return refuse(413, fmt::format("the body is larger than the limit of {} bytes", server_.options.max_body_bytes));
    }
    if (error == http::error::header_limit || error == http::error::buffer_overflow) {
      return refuse(431, fmt::format("the headers are larger than the limit of {} bytes", kMaxHeaderBytes));
    }
    if (error) {
      const bool malformed = error.category() == http::make_error_code(http::error::bad_method).category() &&
                             error != http::error::end_of_stream;
      return malformed ? refuse(400, fmt::format("not a valid HTTP request: {}", error.message())) : close();
    }
    if (parser_->is_done()) return dispatch();
    if (!had_header && boost::beast::iequals(parser_->get()[http::field::expect], "100-continue")) {
      write("HTTP/1.1 100 Continue\r\n\r\n");
    }
    read_more();
  }

  void dispatch() {
    http::request<http::string_body> message = parser_->release();
    keep_alive_ = message.keep_alive();
    chunked_ = message.version() >= 11;
    head_only_ = message.method() == http::verb::head;
    HttpRequest request{head_only_ ? "GET" : std::string(message.method_string()),
                        path_,
                        std::move(message.body()),
                        std::string(message[http::field::authorization]),
                        std::string(message["x-api-key"]),
                        std::string(message[http::field::origin]),
                        std::string(message[http::field::host])};

    phase_ = Phase::kAnswering;
    set_timer(server_.options.keep_alive_seconds / 2);
    ended_ = std::make_shared<std::atomic<int>>(0);
    watch_for_disconnect();
    auto handle = [&handlers = server_.handlers, request = std::move(request),
                   link = std::make_shared<Link>(server_.io, weak_from_this(), ended_)] {
      handlers.handle(request, link);
    };
    if (message.method() == http::verb::post) {
      asio::post(server_.workers, std::move(handle));
    } else {
      handle();
    }
  }

  // A write would notice too, but nothing is written during a prefill or an answer that is not streamed.
  void watch_for_disconnect() {
    socket_.async_wait(Tcp::socket::wait_read, [self = shared_from_this(), ended = ended_](NetError error) {
      if (*ended != 0) return;
      if (!error) self->input_.commit(self->socket_.read_some(self->input_.prepare(kReadBytes), error));
      if (error && error != asio::error::would_block) return self->close();
      if (self->input_.size() < kMaxHeaderBytes) self->watch_for_disconnect();
    });
  }

  void end_exchange(int status) {
    if (ended_ && *ended_ == 0) *ended_ = status;
    on_silence_ = nullptr;
  }

  void write_head(int status, std::string_view content_type, std::string_view framing) {
    keep_alive_ = keep_alive_ && !server_.stopping;
    server_.handlers.count(status);
    write(fmt::format("HTTP/1.1 {} {}\r\nContent-Type: {}\r\nConnection: {}\r\n{}{}{}\r\n", status,
                      std::string(http::obsolete_reason(static_cast<http::status>(status))), content_type,
                      keep_alive_ ? "keep-alive" : "close", status == 503 ? "Retry-After: 1\r\n" : "", headers_,
                      framing));
  }

  void respond(const HttpResponse& response) {
    end_exchange(response.status);
    if (streaming_) {
      send_chunk(format_event(response.event, response.body));
      if (chunked_) write("0\r\n\r\n");
    } else {
      write_head(response.status, response.content_type, fmt::format("Content-Length: {}\r\n", response.body.size()));
      if (!head_only_) write(response.body);
    }
    if (phase_ == Phase::kClosed) return;
    phase_ = Phase::kFlushing;
    set_timer(server_.options.idle_seconds);
    flush();
  }

  void send_chunk(std::string_view text) {
    if (!std::exchange(streaming_, true)) {
      keep_alive_ = keep_alive_ && chunked_;
      headers_ += "Cache-Control: no-cache\r\n";
      write_head(200, "text/event-stream", chunked_ ? "Transfer-Encoding: chunked\r\n" : "");
    }
    if (unsent_.size() > kMaxUnsentBytes) return close();
    write(chunked_ ? fmt::format("{:x}\r\n{}\r\n", text.size(), text) : std::string(text));
  }

  void write(std::string_view bytes) {
    unsent_ += bytes;
    flush();
  }

  void flush() {
    if (!sending_.empty() || phase_ == Phase::kClosed) return;
    if (unsent_.empty()) return phase_ == Phase::kFlushing ? after_response() : void();
    sending_ = std::exchange(unsent_, {});
    write_started_ = asio::steady_timer::clock_type::now();
    asio::async_write(socket_, asio::buffer(sending_), [self = shared_from_this()](NetError error, size_t) {
      self->sending_.clear();
      error ? self->close() : self->flush();
    });
  }

  void after_response() {
    NetError ignored;
    socket_.cancel(ignored);
    if (keep_alive_) return server_.stopping ? close() : read_request();
    // Closing with input unread resets the connection, and the client could lose the response.
    phase_ = Phase::kDraining;
    socket_.shutdown(Tcp::socket::shutdown_send, ignored);
    set_timer(kLingerSeconds);
    drain();
  }

  void drain() {
    socket_.async_read_some(asio::buffer(discarded_), [self = shared_from_this()](NetError error, size_t) {
      error ? self->close() : self->drain();
    });
  }

  void set_timer(double seconds) {
    expire_after(timer_, seconds);
    timer_.async_wait([self = shared_from_this(), number = ++timer_number_](NetError error) {
      if (!error && number == self->timer_number_) self->on_timer();
    });
  }

  void on_timer() {
    const double limit = server_.options.idle_seconds;
    if (phase_ == Phase::kReading && parser_->got_some()) {
      return refuse(408, fmt::format("the request did not arrive within the limit of {} seconds", limit));
    }
    const std::chrono::duration<double> stalled = asio::steady_timer::clock_type::now() - write_started_;
    if (phase_ != Phase::kAnswering || (!sending_.empty() && stalled.count() > limit)) return close();
    set_timer(server_.options.keep_alive_seconds / 2);
    if (!streaming_ || stalled.count() < server_.options.keep_alive_seconds / 2) return;
    // This keeps clients and proxies from giving up during a long prefill.
    send_chunk(": keep-alive\n\n");
    if (on_silence_) on_silence_();
  }

  State& server_;
  Tcp::socket socket_;
  asio::steady_timer timer_;
  uint64_t timer_number_ = 0;
  Phase phase_ = Phase::kReading;

  boost::beast::flat_buffer input_{4 * kMaxHeaderBytes};
  std::optional<http::request_parser<http::string_body>> parser_;
  char discarded_[4096];

  Flag ended_;  // of the latest exchange
  bool keep_alive_ = false, chunked_ = true, head_only_ = false, streaming_ = false;
  std::string path_, headers_, unsent_, sending_;
  std::function<void()> on_silence_;
  asio::steady_timer::time_point write_started_;
};

void HttpServer::State::listen() {
  try {
    NetError not_numeric;
    endpoint = {asio::ip::make_address(options.host, not_numeric), static_cast<uint16_t>(options.port)};
    if (not_numeric) {
      // Of a name's addresses, clients are likeliest to reach the IPv4 one.
      for (const auto& entry : Tcp::resolver(io).resolve(options.host, std::to_string(options.port))) {
        endpoint = entry.endpoint();
        if (endpoint.address().is_v4()) break;
      }
    }
    acceptor = Tcp::acceptor(io, endpoint);
    endpoint = acceptor.local_endpoint();
  } catch (const boost::system::system_error& error) {
    fail(ErrorKind::kIo, "cannot listen on {} port {}: {}; choose another --host or --port", options.host, options.port,
         error.code().message());
  }
}

void HttpServer::State::accept() {
  acceptor.async_accept([this](NetError error, Tcp::socket socket) {
    if (stopping) return;
    if (error) {
      // Most likely there is no file descriptor left, and trying again at once would spin.
      expire_after(timer, 0.1);
      timer.async_wait([this](NetError) { stopping ? void() : accept(); });
      return;
    }
    const auto connection = std::make_shared<Connection>(*this, std::move(socket));
    connections.insert(connection);
    if (std::ssize(connections) > options.max_connections) {
      connection->refuse(503, fmt::format("the limit of {} connections is reached", options.max_connections));
    } else {
      connection->read_request();
    }
    accept();
  });
}

void HttpServer::State::stop() {
  if (std::exchange(stopping, true)) return;
  NetError ignored;
  acceptor.close(ignored);
  signals.clear(ignored);  // a second signal ends the process at once
  signals.cancel(ignored);
  expire_after(timer, options.grace_seconds);
  timer.async_wait([this](NetError cancelled) {
    if (cancelled) return;
    expire_after(timer, kLingerSeconds);
    timer.async_wait([this](NetError) {
      for (const auto& connection : std::set(connections)) connection->close();
    });
    for (const auto& connection : std::set(connections)) connection->on_stop(true);
  });
  for (const auto& connection : std::set(connections)) connection->on_stop(false);
  if (connections.empty()) timer.cancel();
}

void HttpServer::State::forget(const std::shared_ptr<Connection>& connection) {
  connections.erase(connection);
  if (stopping && connections.empty()) timer.cancel();
}

HttpServer::HttpServer(const HttpOptions& options, HttpHandlers handlers)
    : state_(std::make_unique<State>(options, std::move(handlers))) {
  state_->listen();
  if (!options.stop_on_signal) return;
  state_->signals.add(SIGTERM);
  state_->signals.add(SIGINT);
  state_->signals.async_wait([this](NetError, int) { state_->stop(); });
}

HttpServer::~HttpServer() = default;

int HttpServer::port() const { return state_->endpoint.port(); }

bool HttpServer::on_loopback() const { return state_->endpoint.address().is_loopback(); }

void HttpServer::run_aside(std::function<void()> work) { asio::post(state_->slow_workers, std::move(work)); }

void HttpServer::run() {
  state_->accept();
  state_->io.run();
  state_->workers.join();
  state_->slow_workers.join();
}

void HttpServer::stop() {
  asio::post(state_->io, [this] { state_->stop(); });
}

}  // namespace bitsmith
