#pragma once

#include <ctime>
#include <map>
#include <string>
#include <vector>

#include "server/engine_thread.h"
#include "server/http.h"
#include "server/request_log.h"
#include "server/served_model.h"

namespace bitsmith {

struct Protocol;
struct ApiCall;
struct PreparedCall;

struct ServerOptions {
  HttpOptions http;
  EngineOptions engine;
  int max_waiting = 128;  // requests beyond those in the batch
  std::string api_key;    // empty: none is needed
  std::vector<std::string> allowed_origins, allowed_hosts;
  LogOptions log;
};

// OpenAI's and Anthropic's APIs for one model. The model and the back end must outlive it.
class Server {
 public:
  // Listens from here on; run() answers.
  Server(const Model& model, ServedModel served, Backend& backend, ServerOptions options);

  HttpServer& http() { return http_; }
  int64_t context() const { return engine_.context(); }

 private:
  using Client = std::shared_ptr<LoggedExchange>;

  HttpHandlers handlers();
  HttpResponse answer_fault(const HttpFault& fault);
  void handle(const HttpRequest& request, const Client& client);
  void admit(const HttpRequest& request, Exchange& client) const;
  void route(const HttpRequest& request, const Client& client);
  void generate(const Protocol& protocol, const HttpRequest& request, const Client& client);
  void submit(ApiCall call, PreparedCall prepared, const Client& client);
  ApiError queue_full() const;
  HttpResponse count_tokens(const Protocol& protocol, const HttpRequest& request);
  HttpResponse describe_model(bool as_list) const;

  const ServedModel served_;
  const ServerOptions options_;
  const int64_t started_ = std::time(nullptr);
  std::map<int, int64_t> responses_;  // the network thread's own
  RequestLog log_;
  Engine engine_;
  HttpServer http_;
  EngineThread engine_thread_;  // last, so that its exchanges go before the HTTP server does
};

}  // namespace bitsmith
