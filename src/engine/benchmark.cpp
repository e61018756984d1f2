#include "engine/benchmark.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "base/interrupt.h"
#include "base/system.h"
#include "engine/runner.h"
#include "engine/sampler.h"
#include "engine/scheduler.h"

namespace bitsmith {

namespace {

class RandomFeed {
 public:
  RandomFeed(const Model& model, Backend& backend, const BenchmarkOptions& options)
      : runner_(model, backend, options.activations, options.byte_cache),
        random_(options.seed),
        vocab_(model.config().vocab),
        drafts_(options.drafts) {}

  void reset(int batch) {
    states_.assign(batch, {});
    position_ = 0;
  }

  void prefill_to(int64_t end) {
    if (end <= position_) return;
    const int64_t chunk = BatchLimits().chunk_alone;
    for (SequenceState& state : states_) {
      for (int64_t first = position_; first < end; first += chunk) {
        const Slice slice{&state, first, std::min(chunk, end - first)};
        run({&slice, 1}, slice.length, Phase::kPrompt, first + slice.length == end ? 1 : 0);
      }
    }
    position_ = end;
  }

  void decode(int64_t steps) {
    std::vector<Slice> slices;
    for (int64_t step = 0; step < steps; ++step, position_ += 1 + drafts_) {
      slices.clear();
      for (SequenceState& state : states_) slices.push_back({&state, position_, 1 + drafts_, drafts_});
      run(slices, std::ssize(slices) * (1 + drafts_), Phase::kDecode, std::ssize(slices) * (1 + drafts_));
      for (int64_t i = 0; i < std::ssize(states_); ++i) runner_.accept({states_[i], i * drafts_, drafts_});
    }
  }

  BenchmarkPhase measure(int64_t tokens_each, FunctionRef<void()> work) {
    BenchmarkPhase phase{.tokens = tokens_each * std::ssize(states_)};
    runner_.record_into(&phase.profile);
    const double start = monotonic_seconds();
    work();
    phase.seconds = monotonic_seconds() - start;
    runner_.record_into(nullptr);
    return phase;
  }

 private:
  // A token is chosen for each of the last `sampled` rows.
  void run(std::span<const Slice> slices, int64_t rows, Phase phase, int64_t sampled) {
    check_interrupt();
    tokens_.resize(rows);
    for (Token& token : tokens_) token = static_cast<Token>(random_() % vocab_);
    runner_.run(tokens_, slices, phase);
    last_rows_.resize(sampled);
    std::iota(last_rows_.begin(), last_rows_.end(), rows - sampled);
    const Rows logits = runner_.logits(last_rows_);
    for (int64_t row = 0; row < sampled; ++row) sampler_.sample(logits.row(row), {}, 0);
  }

  Runner runner_;
  Sampler sampler_;
  std::mt19937_64 random_;
  int vocab_, drafts_;
  std::vector<SequenceState> states_;
  int64_t position_ = 0;
  std::vector<Token> tokens_;
  std::vector<int64_t> last_rows_;
};

}  // namespace

BenchmarkResult run_benchmark(const Model& model, Backend& backend, const BenchmarkOptions& options) {
  prefault_weights(model, backend.pool());
  RandomFeed feed(model, backend, options);
  feed.reset(1);
  feed.prefill_to(std::min<int64_t>(options.prompt_tokens, 16));
  feed.decode(2);

  BenchmarkResult result;
  feed.reset(options.batch);
  result.prefill = feed.measure(options.prompt_tokens, [&] { feed.prefill_to(options.prompt_tokens); });
  feed.prefill_to(options.context);
  result.decode = feed.measure(options.decode_tokens, [&] { feed.decode(options.decode_tokens); });
  return result;
}

}  // namespace bitsmith
