#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "base/table.h"
#include "base/units.h"
#include "cli/generation_flags.h"
#include "engine/benchmark.h"
#include "hub/hub.h"

namespace bitsmith {

namespace {

constexpr int64_t kMaxBenchTokens = 1 << 20;

// The mean over the layers that have experts.
double mean_experts_reached(const Profile& profile) {
  double reached = 0, layers = 0;
  for (const std::vector<bool>& layer : profile.experts_reached) {
    reached += static_cast<double>(std::count(layer.begin(), layer.end(), true));
    layers += layer.empty() ? 0 : 1;
  }
  return layers > 0 ? reached / layers : 0;
}

// The operations that ran, and then the whole phase, whose time includes choosing the tokens.
std::vector<std::pair<std::string, Profile::Entry>> operations_of(const BenchmarkPhase& phase) {
  std::vector<std::pair<std::string, Profile::Entry>> operations;
  Profile::Entry total{.seconds = phase.seconds};
  for (int i = 0; i < kOperationCount; ++i) {
    const Profile::Entry& entry = phase.profile.entries[i];
    if (entry.seconds > 0) operations.emplace_back(operation_name(static_cast<Operation>(i)), entry);
    total.bytes += entry.bytes;
    total.multiply_adds += entry.multiply_adds;
  }
  if (phase.tokens > 0) operations.emplace_back("total", total);
  return operations;
}

double giga_per_second(int64_t amount, double seconds) { return static_cast<double>(amount) / seconds / 1e9; }

class BenchCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {model_argument(model_),
            {"--prompt-tokens", &options_.prompt_tokens, "Tokens that each sequence prefills"},
            {"--decode-tokens", &options_.decode_tokens, "Tokens that each sequence decodes"},
            {"--batch", &options_.batch, "Sequences that decode together"},
            {"--context", &options_.context, "Prefill on, untimed, to this many tokens before decoding"},
            {"--num-draft-tokens", &options_.drafts, "Drafts to verify in each step, which still counts as one token"},
            {"--kv-bits", &kv_bits_, "8 halves the memory of keys and values"},
            activations_argument(activations_),
            {"--bandwidth", &bandwidth_, "The machine's memory bandwidth in GB/s, to show the share that is reached"},
            {"--json", &json_, "Print one JSON object"}};
  }

  void run(Backend& backend) override {
    check_flag_range("--prompt-tokens", options_.prompt_tokens, 0, kMaxBenchTokens);
    check_flag_range("--decode-tokens", options_.decode_tokens, 0, kMaxBenchTokens);
    check_flag_range("--context", options_.context, 0, kMaxBenchTokens);
    check_flag_range("--batch", options_.batch, 1, 256);
    EngineSettings{.draft = "none", .num_draft_tokens = options_.drafts, .kv_bits = kv_bits_}.check();
    options_.byte_cache = kv_bits_ == 8;
    if (bandwidth_ && !(*bandwidth_ > 0)) fail(ErrorKind::kUsage, "--bandwidth is {}; give GB/s above 0", *bandwidth_);
    const Model model(resolve_model(model_));
    options_.context = std::max(options_.context, options_.prompt_tokens);
    if (const int64_t length = options_.context + options_.decode_tokens; length > model.config().max_positions) {
      warn("{} tokens are more than the model's context of {}; the timing holds, but its answers would not", length,
           model.config().max_positions);
    }
    options_.activations = parse_activations(activations_);
    const BenchmarkResult result = run_benchmark(model, backend, options_);
    print_result(json_ ? dump_json(as_json(model, backend, result), 2) + "\n" : as_text(model, backend, result));
  }

 private:
  Json as_json(const Model& model, const Backend& backend, const BenchmarkResult& result) const {
    Json json = {{"prefill_tokens_per_second", result.prefill.tokens_per_second()},
                 {"decode_tokens_per_second", result.decode.tokens_per_second()},
                 {"decode_bytes_per_token", model.decode_bytes()},
                 {"peak_memory_bytes", peak_memory_bytes()},
                 {"kernels", backend.name()},
                 {"processor", processor_name()},
                 {"threads", backend.pool().size()},
                 {"activations", activations_},
                 {"prompt_tokens", options_.prompt_tokens},
                 {"decode_tokens", options_.decode_tokens},
                 {"batch", options_.batch},
                 {"context", options_.context},
                 {"prefill", as_json(result.prefill)},
                 {"decode", as_json(result.decode)}};
    if (model.config().experts > 0) {
      json["experts"] = model.config().experts;
      json["experts_reached"] = mean_experts_reached(result.prefill.profile);
    }
    return json;
  }

  Json as_json(const BenchmarkPhase& phase) const {
    Json operations = Json::object();
    for (const auto& [name, entry] : operations_of(phase)) {
      operations[name] = {{"seconds", entry.seconds}, {"bytes", entry.bytes}, {"multiply_adds", entry.multiply_adds}};
      if (bandwidth_) operations[name]["bandwidth_share"] = giga_per_second(entry.bytes, entry.seconds) / *bandwidth_;
    }
    return operations;
  }

  std::string as_text(const Model& model, const Backend& backend, const BenchmarkResult& result) const {
    std::string text = fmt::format("{}, {} threads, {} kernels, {} activations, batch {}\n", processor_name(),
                                   backend.pool().size(), backend.name(), activations_, options_.batch);
    text += fmt::format("Prefill of {} tokens: {:.1f} tokens/s\n", format_count(options_.prompt_tokens),
                        result.prefill.tokens_per_second());
    text += fmt::format("Decode of {} tokens after {}: {:.2f} tokens/s, {} of weights a token\n",
                        format_count(options_.decode_tokens), format_count(options_.context),
                        result.decode.tokens_per_second(), format_size(model.decode_bytes()));
    if (model.config().experts > 0) {
      text += fmt::format("The prompt reached {:.1f} of a layer's {} experts on average\n",
                          mean_experts_reached(result.prefill.profile), model.config().experts);
    }
    text += fmt::format("Peak memory: {}\n", format_size(peak_memory_bytes()));
    return text + as_table("prefill", result.prefill) + as_table("decode", result.decode);
  }

  std::string as_table(const std::string& title, const BenchmarkPhase& phase) const {
    if (phase.tokens == 0) return "";
    Table table = {{title, "ms/token", "time", "G mul-adds/s", "GB/s"}};
    if (bandwidth_) table.back().emplace_back("of bandwidth");
    for (const auto& [name, entry] : operations_of(phase)) {
      const double rate = giga_per_second(entry.bytes, entry.seconds);
      table.push_back({name, fmt::format("{:.3f}", 1000 * entry.seconds / static_cast<double>(phase.tokens)),
                       fmt::format("{:.1f}%", 100 * entry.seconds / phase.seconds),
                       fmt::format("{:.1f}", giga_per_second(entry.multiply_adds, entry.seconds)),
                       fmt::format("{:.1f}", rate)});
      if (bandwidth_) table.back().push_back(fmt::format("{:.0f}%", 100 * rate / *bandwidth_));
    }
    return "\n" + format_table(table);
  }

  std::string model_, activations_ = "int8";
  std::optional<int> kv_bits_;
  BenchmarkOptions options_;
  std::optional<double> bandwidth_;
  bool json_ = false;
};

const RegisterCommand<BenchCommand> kBenchCommand("bench", "Measure prefill and decode speed",
                                                  "bitsmith bench --model out --prompt-tokens 512 --batch 6");

}  // namespace

}  // namespace bitsmith
