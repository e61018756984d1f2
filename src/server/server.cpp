#include "server/server.h"

#include "server/access.h"
#include "server/metrics.h"
#include "server/protocol.h"
#include "server/reply_stream.h"

namespace bitsmith {

namespace {

struct Route {
  std::string_view path;
  const Protocol* protocol;
  bool only_counts = false;
};
constexpr Route kRoutes[] = {
    {"/chat/completions", &kChatProtocol}, {"/completions", &kCompletionsProtocol},
    {"/responses", &kResponsesProtocol},   {"/responses/input_tokens", &kResponsesProtocol, true},
    {"/messages", &kMessagesProtocol},     {"/messages/count_tokens", &kMessagesProtocol, true}};

// Clients differ on whether /v1 belongs to the base address, so it may be there twice or not at all.
std::string_view bare_path(std::string_view path) {
  for (int i = 0; i < 2 && path.starts_with("/v1/"); ++i) path.remove_prefix(3);
  if (path.ends_with('/')) path.remove_suffix(1);
  return path;
}

const Route* find_route(std::string_view path) {
  const Route* found = std::ranges::find(kRoutes, bare_path(path), &Route::path);
  return found == std::end(kRoutes) ? nullptr : found;
}

// A client that learns how much of its prompt was cached, from the usage or by timing, could otherwise guess another's
// prompt a token at a time.
EngineOptions with_cache_in_blocks(EngineOptions options) {
  options.cache_block = 64;
  return options;
}

HttpResponse error_for(std::string_view path, const ApiError& error, bool streaming) {
  const Route* route = find_route(path);
  return (route != nullptr ? *route->protocol : kChatProtocol).error(error, streaming);
}

}  // namespace

Server::Server(const Model& model, ServedModel served, Backend& backend, ServerOptions options)
    : served_(std::move(served)),
      options_(std::move(options)),
      log_(options_.log),
      engine_(model, make_vocabulary(served_.tokenizer), backend, with_cache_in_blocks(options_.engine)),
      http_(options_.http, handlers()),
      engine_thread_(engine_, int64_t{options_.engine.batch.max_running} + options_.max_waiting,
                     options_.engine.batch.max_running) {}

HttpHandlers Server::handlers() {
  return {[this](const HttpRequest& request, const std::shared_ptr<Exchange>& exchange) {
            handle(request, std::make_shared<LoggedExchange>(request, exchange, log_));
          },
          [this](const HttpFault& fault) { return answer_fault(fault); }, [this](int status) { ++responses_[status]; }};
}

HttpResponse Server::answer_fault(const HttpFault& fault) {
  if (!fault.handled) log_.add(fault.path.empty() ? "-" : fault.path, fault.status, fault.message);
  return error_for(fault.path, {fault.status, std::string(fault.message)}, fault.streaming);
}

void Server::handle(const HttpRequest& request, const Client& client) {
  if (client->ended_with() != 0) return;
  try {
    admit(request, *client);
    route(request, client);
  } catch (const std::exception&) {
    const ApiError error = current_api_error();
    client->refuse(error, error_for(request.path, error, false));
  }
}

void Server::admit(const HttpRequest& request, Exchange& client) const {
  if (http_.on_loopback() && !host_allowed(request.host, options_.allowed_hosts) &&
      !host_allowed(request.host, {options_.http.host})) {
    throw ApiError(403,
                   "the Host header names another machine; to allow that name, start the server with --allowed-hosts");
  }
  if (!request.origin.empty()) {
    if (!origin_allowed(request.origin, options_.allowed_origins)) {
      throw ApiError(403, "pages of this origin may not use the server; start it with --allowed-origins");
    }
    client.add_header("Access-Control-Allow-Origin", request.origin);
    client.add_header("Access-Control-Allow-Headers", "Authorization, *");
    client.add_header("Vary", "Origin");
  }
  const bool open = options_.api_key.empty() || request.method == "OPTIONS" || request.path == "/health";
  if (!open && !has_api_key(request, options_.api_key)) {
    client.add_header("WWW-Authenticate", "Bearer");
    throw ApiError(401, "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'",
                   "", "invalid_api_key");
  }
}

void Server::route(const HttpRequest& request, const Client& client) {
  if (request.method == "OPTIONS") return client->respond({});
  const auto is = [&](std::string_view method, bool path_matches) {
    if (!path_matches || request.method == method) return path_matches;
    client->add_header("Allow", std::string(method));
    throw ApiError(405, fmt::format("this path takes {} requests", method));
  };
  if (const Route* found = find_route(request.path); is("POST", found != nullptr)) {
    return found->only_counts ? client->respond(count_tokens(*found->protocol, request))
                              : generate(*found->protocol, request, client);
  }
  const std::string_view path = bare_path(request.path);
  if (is("GET", path == "/health")) {
    engine_.check_weights();
    return client->respond({.body = R"({"status":"ok"})"});
  }
  if (is("GET", path == "/models" || path.starts_with("/models/")))
    return client->respond(describe_model(path == "/models"));
  if (is("GET", path == "/metrics")) {
    return client->respond({200, format_metrics(engine_thread_.statistics(), responses_), "text/plain; version=0.0.4"});
  }
  throw ApiError(404,
                 "no such path; there are /v1/chat/completions, /v1/completions, /v1/responses, /v1/messages, "
                 "/v1/models, /health and /metrics");
}

ApiError Server::queue_full() const {
  return {503, fmt::format("the queue is at its limit of {} requests; try again later", options_.max_waiting), "",
          "queue_full"};
}

void Server::generate(const Protocol& protocol, const HttpRequest& request, const Client& client) {
  if (engine_thread_.full()) throw queue_full();
  const auto work = std::make_shared<std::pair<ApiCall, PreparedCall>>(read_api_call(protocol, request.body, served_),
                                                                       PreparedCall());
  auto& [call, prepared] = *work;
  log_.ignore(call.ignored);
  // A header holds no line end.
  call.settings.cache_scope.insert(0, request.origin + "\n");
  try {
    prepared = prepare_call(call, served_, context());
  } catch (const PromptTooLong& error) {
    throw protocol.too_long(error);
  }
  if (!prepared.needs_grammar) return submit(std::move(call), std::move(prepared), client);
  http_.run_aside([this, &protocol, work, client] {
    try {
      if (client->ended_with() != 0) return;
      compile_grammar(work->first, served_, work->second);
      submit(std::move(work->first), std::move(work->second), client);
    } catch (const std::exception&) {
      const ApiError error = current_api_error();
      client->refuse(error, protocol.error(error, false));
    }
  });
}

void Server::submit(ApiCall call, PreparedCall prepared, const Client& client) {
  const auto stream = make_reply_stream(std::move(prepared.rules), std::move(call.writer), client);
  if (!engine_thread_.submit(std::move(prepared.batch), stream)) throw queue_full();
}

HttpResponse Server::count_tokens(const Protocol& protocol, const HttpRequest& request) {
  const ApiCall call = read_api_call(protocol, request.body, served_);
  log_.ignore(call.ignored);
  Json body = {{"input_tokens", count_prompt_tokens(std::get<Chat>(call.input), served_, context())}};
  if (&protocol == &kResponsesProtocol) body["object"] = "response.input_tokens";
  return {.body = dump_json(body)};
}

// The context goes under the names that OpenRouter, vLLM and Anthropic give it, since OpenAI has none.
HttpResponse Server::describe_model(bool as_list) const {
  const Json entry = {{"id", served_.name},
                      {"object", "model"},
                      {"created", started_},
                      {"owned_by", "bitsmith"},
                      {"context_length", context()},
                      {"max_model_len", context()},
                      {"max_input_tokens", context() - 1},
                      {"type", "model"},
                      {"display_name", served_.name}};
  return {.body = dump_json(as_list ? Json{{"object", "list"}, {"data", Json::array({entry})}, {"has_more", false}}
                                    : entry)};
}

}  // namespace bitsmith
