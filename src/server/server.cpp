#include "server/server.h"

#include "base/error.h"
#include "server/access.h"
#include "server/metrics.h"
#include "server/openai_response.h"

namespace bitsmith {

Server::Server(const Model& model, ServedModel served, Backend& backend, ServerOptions options)
    : served_(std::move(served)),
      options_(std::move(options)),
      engine_(model, make_vocabulary(served_.tokenizer, model.config()), backend, options_.engine),
      http_(options_.http, handlers()),
      engine_thread_(engine_, int64_t{options_.engine.batch.max_running} + options_.max_waiting) {}

HttpHandlers Server::handlers() {
  return {[this](const HttpRequest& request, const std::shared_ptr<Exchange>& exchange) { handle(request, exchange); },
          [](int status, std::string_view message) { return error_response({status, std::string(message)}); },
          [this](int status) { ++responses_[status]; }};
}

void Server::handle(const HttpRequest& request, const std::shared_ptr<Exchange>& exchange) {
  try {
    admit(request, *exchange);
    route(request, exchange);
  } catch (const ApiError& error) {
    exchange->respond(error_response(error));
  } catch (const Error& error) {
    exchange->respond(error_response({error.kind() == ErrorKind::kInput ? 400 : 500, error.what()}));
  } catch (const std::exception& error) {
    exchange->respond(error_response({500, error.what()}));
  }
}

void Server::admit(const HttpRequest& request, Exchange& exchange) const {
  if (!request.origin.empty()) {
    if (!origin_allowed(request.origin, options_.allowed_origins)) {
      throw ApiError(403, "pages of this origin may not use the server; start it with --allowed-origins");
    }
    exchange.add_header("Access-Control-Allow-Origin", request.origin);
    exchange.add_header("Access-Control-Allow-Headers", "Authorization, *");
    exchange.add_header("Vary", "Origin");
  }
  const bool open = options_.api_key.empty() || request.method == "OPTIONS" || request.path == "/health";
  if (!open && !has_api_key(request.authorization, options_.api_key)) {
    exchange.add_header("WWW-Authenticate", "Bearer");
    throw ApiError(401, "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'", "",
                   "invalid_api_key");
  }
}

void Server::route(const HttpRequest& request, const std::shared_ptr<Exchange>& exchange) {
  if (request.method == "OPTIONS") return exchange->respond({});
  std::string_view path = request.path;
  if (path.starts_with("/v1/")) path.remove_prefix(3);
  if (path.ends_with('/')) path.remove_suffix(1);
  const auto is = [&](std::string_view method, bool path_matches) {
    if (!path_matches || request.method == method) return path_matches;
    exchange->add_header("Allow", std::string(method));
    throw ApiError(405, fmt::format("this path takes {} requests", method));
  };
  if (is("POST", path == "/chat/completions")) return complete(Endpoint::kChat, request, exchange);
  if (is("POST", path == "/completions")) return complete(Endpoint::kCompletions, request, exchange);
  if (is("GET", path == "/health")) return exchange->respond({.body = R"({"status":"ok"})"});
  if (is("GET", path == "/models" || path.starts_with("/models/"))) {
    return exchange->respond(model_response(served_, started_, path == "/models"));
  }
  if (is("GET", path == "/metrics")) {
    return exchange->respond(
        {200, format_metrics(engine_thread_.statistics(), responses_), "text/plain; version=0.0.4"});
  }
  throw ApiError(404,
                 "no such path; there are /v1/chat/completions, /v1/completions, /v1/models, /health and /metrics");
}

void Server::complete(Endpoint endpoint, const HttpRequest& request, const std::shared_ptr<Exchange>& exchange) {
  if (!engine_thread_.full()) {
    ApiCall call = parse_api_call(endpoint, request.body, served_);
    if (std::ssize(call.request.prompt) >= engine_.context()) {
      // Agents look for this wording and this code to know that they should shorten their history.
      throw ApiError(
          400,
          fmt::format("this model's maximum context length is {} tokens, answer included, but the prompt has "
                      "{} tokens; shorten it",
                      engine_.context(), call.request.prompt.size()),
          endpoint == Endpoint::kChat ? "messages" : "prompt", "context_length_exceeded");
    }
    if (engine_thread_.submit(std::move(call.request), make_response_writer(call.style, served_, exchange))) return;
  }
  throw ApiError(503, fmt::format("the queue is at its limit of {} requests; try again later", options_.max_waiting),
                 "", "queue_full");
}

}  // namespace bitsmith
