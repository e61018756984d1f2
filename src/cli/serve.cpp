#include <algorithm>
#include <cstdlib>

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "base/units.h"
#include "cli/generation_config_flag.h"
#include "cli/generation_flags.h"
#include "cli/template_flags.h"
#include "engine/memory_budget.h"
#include "engine/runner.h"
#include "hub/hub.h"
#include "server/server.h"

namespace bitsmith {

namespace {

// Half of the memory that the weights leave, so that snapshots do not push them out.
int64_t default_cache_bytes(const Model& model) {
  return std::clamp<int64_t>((total_memory_bytes() - model.files.resident_bytes()) / 2, 256'000'000, 2'000'000'000);
}

// In LogLevel's order. They are mlx-lm's.
constexpr std::string_view kLogLevels[] = {"critical", "error", "warning", "info", "debug"};

// mlx-lm separates them with commas.
std::vector<std::string> split_lists(const std::vector<std::string>& lists) {
  std::vector<std::string> items;
  for (const std::string& list : lists) {
    for (size_t start = 0, end = 0; end != std::string::npos; start = end + 1) {
      end = list.find(',', start);
      items.push_back(list.substr(start, end - start));
    }
  }
  return items;
}

class ServeCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    BatchLimits& batch = options_.engine.batch;
    std::vector<Argument> arguments = flags_.around(
        {{"--served-model-name", &served_name_, "The model's name in responses; by default, what --model says"},
         {"--host", &options_.http.host, "The address to listen on"},
         {"--port", &options_.http.port, "0 takes a free port"},
         {"--api-key", &api_key_, "Clients must send this key; by default, the variable BITSMITH_API_KEY"},
         {"--allowed-origins", &origins_, "Web origins, beyond this machine's, that may call the server; * for all"},
         {"--allowed-hosts", &hosts_, "Names, beyond this machine's, that a server on loopback answers to; * for all"},
         {.names = "--log-level",
          .target = &log_level_,
          .help = "info gives a line a request; warning only failures; debug adds /health and /metrics",
          .choices = {std::begin(kLogLevels), std::end(kLogLevels)}},

         {"--chat-template-args", &template_variables_, "Default template variables, as a JSON object"},
         {"--context", &options_.engine.context, "Tokens in a prompt and its answer; 0 is the model's limit"},
         {.names = "--max-memory",
          .target = &max_memory_,
          .help = "For the whole process; by default, what the system allows",
          .value_name = "SIZE"},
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
         {"--idle-timeout", &idle_seconds_, "Seconds that a client may take to send a request or to read"}});
    generation_config_.add_to(arguments, flags_.answer);
    flags_.refused.add_to(arguments, {"--adapter-path", "--prompt-concurrency"},
                          {"--trust-remote-code", "--use-default-chat-template", "--pipeline"});
    return arguments;
  }

  void run(Backend& backend) override {
    generation_config_.apply(flags_.answer);
    check_flags();
    fill_options();
    const auto variables = parse_template_variables(template_variables_, "--chat-template-args");
    const fs::path folder = resolve_model(flags_.model);
    generation_config_.apply_over(folder, flags_.answer);
    RequestDefaults defaults{flags_.answer.sampling, flags_.answer.token_limit(), flags_.answer.max_thinking_tokens,
                             variables};

    const Model model(folder);
    flags_.engine.apply(model, flags_.model, options_.engine);
    if (!cache_size_) options_.engine.cache_bytes = default_cache_bytes(model);
    const std::string name = served_name_.value_or(flags_.model);
    const std::optional<ChatTemplate> chat_template = load_chat_template(folder, flags_.chat_template);
    ServedModel served{name, Tokenizer::load(folder, chat_template), chat_template, std::move(defaults),
                       flags_.allow_markers};
    const int threads = backend.pool().size();
    options_.engine.memory_bytes = max_memory_
                                       ? engine_memory_within(parse_size(*max_memory_, "--max-memory"), model, threads)
                                       : default_engine_memory(model, threads);
    prefault_weights(model, backend.pool());

    use_small_thread_stacks();
    Server server(model, std::move(served), backend, options_);
    if (!server.http().on_loopback() && options_.api_key.empty()) {
      warn("anyone who can reach {} can use this server; set --api-key", options_.http.host);
    }
    const std::string& host = options_.http.host;
    note("Serving {} at http://{}:{}/v1 with a context of {} tokens", name,
         host.find(':') == std::string::npos ? host : "[" + host + "]", server.http().port(), server.context());
    server.http().run();
  }

 private:
  void check_flags() const {
    flags_.check();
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
    if (served_name_ == "") fail(ErrorKind::kUsage, "--served-model-name is empty; give a name, or leave the flag out");
    if (options_.http.host.empty()) fail(ErrorKind::kUsage, "--host is empty; give an address such as 127.0.0.1");
  }

  void fill_options() {
    const char* key_variable = std::getenv("BITSMITH_API_KEY");
    options_.api_key = api_key_.value_or(key_variable != nullptr ? key_variable : "");
    options_.http.max_body_bytes = parse_size(body_size_, "--max-body-size");
    options_.http.idle_seconds = idle_seconds_;
    options_.log.level = static_cast<LogLevel>(std::ranges::find(kLogLevels, log_level_) - std::begin(kLogLevels));
    options_.http.stop_on_signal = true;
    options_.engine.activations = parse_activations(flags_.activations);
    if (cache_size_ && cache_size_ != "0")
      options_.engine.cache_bytes = parse_size(*cache_size_, "--prompt-cache-bytes");
    BatchLimits& batch = options_.engine.batch;
    batch.chunk_shared = std::min(batch.chunk_shared, batch.chunk_alone);
    options_.allowed_origins = split_lists(origins_);
    options_.allowed_hosts = split_lists(hosts_);
  }

  std::string template_variables_ = "{}", body_size_ = "8MB";
  std::string log_level_ = "info";
  std::optional<std::string> api_key_, cache_size_, max_memory_, served_name_;
  GenerationConfigFlag generation_config_;
  std::vector<std::string> origins_, hosts_;
  int idle_seconds_ = 60;
  ServerOptions options_;
  RunFlags flags_;
};

const RegisterCommand<ServeCommand> kServeCommand("serve", "Serve a model through OpenAI's and Anthropic's APIs",
                                                  "bitsmith serve --model out --port 8080");

}  // namespace

}  // namespace bitsmith
