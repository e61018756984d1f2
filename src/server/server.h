#pragma once

#include <ctime>
#include <map>
#include <string>
#include <vector>

#include "server/engine_thread.h"
#include "server/http.h"
#include "server/openai_request.h"

namespace bitsmith {

struct ServerOptions {
  HttpOptions http;
  EngineOptions engine;
  int max_waiting = 128;  // requests beyond those in the batch
  std::string api_key;    // empty: none is needed
  std::vector<std::string> allowed_origins;
};

// The OpenAI-compatible server for one model. The model and the back end must outlive it.
class Server {
 public:
  // Listens from here on; run() answers.
  Server(const Model& model, ServedModel served, Backend& backend, ServerOptions options);

  HttpServer& http() { return http_; }

 private:
  HttpHandlers handlers();
  void handle(const HttpRequest& request, const std::shared_ptr<Exchange>& exchange);
  void admit(const HttpRequest& request, Exchange& exchange) const;
  void route(const HttpRequest& request, const std::shared_ptr<Exchange>& exchange);
  void complete(Endpoint endpoint, const HttpRequest& request, const std::shared_ptr<Exchange>& exchange);

  const ServedModel served_;
  const ServerOptions options_;
  const int64_t started_ = std::time(nullptr);
  std::map<int, int64_t> responses_;  // the network thread's own
  Engine engine_;
  HttpServer http_;
  EngineThread engine_thread_;  // last, so that its exchanges go before the HTTP server does
};

}  // namespace bitsmith
