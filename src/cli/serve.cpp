#include <algorithm>
#include <cstdlib>

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "base/units.h"
#include "cli/generation_flags.h"
#include "engine/runner.h"
#include "hub/hub.h"
#include "server/server.h"

namespace bitsmith {

namespace {

// Half of the memory that the weights leave, so that snapshots do not push them out.
int64_t default_cache_bytes(const Model& model) {
  return std::clamp<int64_t>((total_memory_bytes() - model.files.bytes()) / 2, 256'000'000, 2'000'000'000);
}

class ServeCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    BatchLimits& batch = options_.engine.batch;
    std::vector<Argument> arguments = {
        model_argument(model_),
        {"--host", &options_.http.host, "The address to listen on"},
        {"--port", &options_.http.port, "0 takes a free port"},
        {"--api-key", &api_key_, "Clients must send this key; by default, the variable BITSMITH_API_KEY"},
        {"--allowed-origins", &origins_, "Web origins, beyond this machine's, that may call the server; * for all"},
        {"--chat-template-args", &template_variables_, "Default template variables, as a JSON object"},
        {"--context", &options_.engine.context, "Tokens in a prompt and its answer; 0 is the model's limit"},
        {"--decode-concurrency", &batch.max_running, "Requests in the batch"},
        {"--prefill-step-size", &batch.chunk_alone, "Prompt tokens in one step"},
        {"--shared-step-size", &batch.chunk_shared, "The same while other requests decode"},
        {.names = "--prompt-cache-bytes",
         .target = &cache_size_,
         .help = "The prefix cache; by default half of the spare memory, up to 2GB",
         .value_name = "SIZE"},
        {"--prompt-cache-size", &options_.engine.cache_entries, "Snapshots in the prefix cache"},
        {"--max-queue", &options_.max_waiting, "Requests that may wait for the batch"},
        {"--max-connections", &options_.http.max_connections, "Open connections"},
        {.names = "--max-body-size", .target = &body_size_, .help = "The largest request", .value_name = "SIZE"},
        {"--idle-timeout", &idle_seconds_, "Seconds that a client may take to send a request or to read"},
        activations_argument(activations_)};
    answer_.add_to(arguments);
    refused_.add_to(arguments,
                    {"--adapter-path", "--draft-model", "--num-draft-tokens", "--log-level", "--chat-template",
                     "--prompt-concurrency", "--kv-bits", "--kv-group-size", "--quantized-kv-start"},
                    {"--trust-remote-code", "--use-default-chat-template", "--pipeline"});
    return arguments;
  }

  void run(Backend& backend) override {
    check_flags();
    fill_options();
    RequestDefaults defaults{answer_.sampling, answer_.token_limit(), answer_.max_thinking_tokens,
                             parse_template_variables(template_variables_, "--chat-template-args")};
    const fs::path folder = resolve_model(model_);
    const Model model(folder);
    if (!cache_size_) options_.engine.cache_bytes = default_cache_bytes(model);
    ServedModel served{model_, Tokenizer::load(folder), ChatTemplate::load(folder), std::move(defaults)};
    prefault_weights(model, backend.pool());

    Server server(model, std::move(served), backend, options_);
    if (!server.http().on_loopback() && options_.api_key.empty()) {
      warn("anyone who can reach {} can use this server; set --api-key", options_.http.host);
    }
    const std::string& host = options_.http.host;
    note("Serving {} at http://{}:{}/v1", model_, host.find(':') == std::string::npos ? host : "[" + host + "]",
         server.http().port());
    server.http().run();
  }

 private:
  void check_flags() const {
    refused_.check();
    answer_.check();
    check_flag_range("--port", options_.http.port, 0, 65535);
    check_flag_range("--context", options_.engine.context, 0);
    check_flag_range("--decode-concurrency", options_.engine.batch.max_running, 1, 256);
    check_flag_range("--prefill-step-size", options_.engine.batch.chunk_alone, 1, 65536);
    check_flag_range("--shared-step-size", options_.engine.batch.chunk_shared, 1, 65536);
    check_flag_range("--prompt-cache-size", options_.engine.cache_entries, 0, 65536);
    check_flag_range("--max-queue", options_.max_waiting, 0);
    check_flag_range("--max-connections", options_.http.max_connections, 1);
    check_flag_range("--idle-timeout", idle_seconds_, 1, 86400);
    if (api_key_ == "") fail(ErrorKind::kUsage, "--api-key is empty; give a key, or leave the flag out");
    if (options_.http.host.empty()) fail(ErrorKind::kUsage, "--host is empty; give an address such as 127.0.0.1");
  }

  void fill_options() {
    const char* key_variable = std::getenv("BITSMITH_API_KEY");
    options_.api_key = api_key_.value_or(key_variable != nullptr ? key_variable : "");
    options_.http.max_body_bytes = parse_size(body_size_, "--max-body-size");
    options_.http.idle_seconds = idle_seconds_;
    options_.http.stop_on_signal = true;
    options_.engine.activations = parse_activations(activations_);
    if (cache_size_ && cache_size_ != "0")
      options_.engine.cache_bytes = parse_size(*cache_size_, "--prompt-cache-bytes");
    BatchLimits& batch = options_.engine.batch;
    batch.chunk_shared = std::min(batch.chunk_shared, batch.chunk_alone);
    for (const std::string& list : origins_) {  // mlx-lm separates them with commas
      for (size_t start = 0, end = 0; end != std::string::npos; start = end + 1) {
        end = list.find(',', start);
        options_.allowed_origins.push_back(list.substr(start, end - start));
      }
    }
  }

  std::string model_, template_variables_ = "{}", body_size_ = "8MB", activations_ = "int8";
  std::optional<std::string> api_key_, cache_size_;
  std::vector<std::string> origins_;
  int idle_seconds_ = 60;
  ServerOptions options_;
  AnswerFlags answer_;
  RefusedFlags refused_;
};

const RegisterCommand<ServeCommand> kServeCommand("serve", "Serve a model through OpenAI's API",
                                                  "bitsmith serve --model out --port 8080");

}  // namespace

}  // namespace bitsmith
