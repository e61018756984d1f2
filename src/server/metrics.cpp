#include "server/metrics.h"

#include <fmt/format.h>

#include "base/system.h"

namespace bitsmith {

std::string format_metrics(const EngineStatistics& engine, const std::map<int, int64_t>& responses) {
  std::string text;
  const auto describe = [&](std::string_view name, std::string_view type, std::string_view help) {
    text += fmt::format("# HELP bitsmith_{0} {2}\n# TYPE bitsmith_{0} {1}\n", name, type, help);
  };
  const auto metric = [&](std::string_view name, int64_t value, std::string_view help) {
    describe(name, name.ends_with("_total") ? "counter" : "gauge", help);
    text += fmt::format("bitsmith_{} {}\n", name, value);
  };
  describe("http_responses_total", "counter", "Responses by status.");
  for (const auto& [status, count] : responses) {
    text += fmt::format("bitsmith_http_responses_total{{status=\"{}\"}} {}\n", status, count);
  }
  metric("requests_running", engine.load.running, "Requests in the batch after the last step.");
  metric("requests_waiting", engine.unfinished - engine.load.running, "Accepted requests that are not in it yet.");
  metric("requests_finished_total", engine.finished, "Requests that got their whole answer.");
  metric("requests_cancelled_total", engine.cancelled, "Requests whose client left.");
  metric("requests_failed_total", engine.failed, "Requests that an error in the engine ended.");
  metric("prompt_tokens_total", engine.prompt_tokens, "Prompt tokens, cached ones included.");
  metric("cached_tokens_total", engine.cached_tokens, "Prompt tokens that came from the prefix cache.");
  metric("generated_tokens_total", engine.generated_tokens, "Tokens generated.");
  metric("drafted_tokens_total", engine.load.drafted_tokens, "Guessed tokens that were verified.");
  metric("accepted_tokens_total", engine.load.accepted_tokens, "Those of them that were right.");
  metric("prefix_cache_bytes", engine.load.cache_bytes, "Size of the prefix cache.");
  metric("prefix_cache_entries", engine.load.cache_entries, "Snapshots in the prefix cache.");
  metric("reserved_bytes", engine.load.reserved_bytes, "Memory set aside for the requests in the batch.");
  metric("peak_memory_bytes", peak_memory_bytes(), "Most memory held so far; on macOS, without the mapped weights.");
  describe("time_to_first_token_seconds", "summary", "From acceptance to the first token.");
  text += fmt::format("bitsmith_time_to_first_token_seconds_sum {}\nbitsmith_time_to_first_token_seconds_count {}\n",
                      engine.first_token_seconds, engine.first_tokens);
  return text;
}

}  // namespace bitsmith
