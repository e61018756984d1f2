#include "base/error.h"
#include "base/log.h"
#include "base/units.h"
#include "corpus/calibration_text.h"
#include "corpus/text_sample.h"
#include "job/agreement.h"
#include "job/steps/steps.h"
#include "job/writing_phase.h"

namespace bitsmith {

namespace {

int64_t wanted_tokens(const Job& job) {
  if (job.calibrates) {
    const double usual = job.effort.calibration_share * real(default_calibration_tokens(job.files().config()));
    return job.options.calibration_tokens.number().value_or(static_cast<int64_t>(usual));
  }
  // Files cost nothing to read, and a probe scores only the start of each piece.
  return job.plans() ? job.probe_tokens() * (job.writer && !job.options.calibration ? 1 : 4) : 0;
}

// Small files are read at once, so that the job is priced by the tokens that they hold.
void read_calibration_files(Job& job) {
  constexpr double kBytesPerSecond = 20e6, kQuickBytes = 100e6;
  const Words& files = *job.options.calibration;
  double bytes = 0;
  bool has_pipe = false;
  for (const std::string& file : job.options.calibration.files()) {
    has_pipe |= !fs::is_regular_file(file);
    bytes += fs::is_regular_file(file) ? static_cast<double>(fs::file_size(file)) : 0;
  }
  const int64_t memory = MemoryModel(job.files()).opening + sampling_memory_bytes(job.tokens);
  const auto read = [&job, &files] {
    if (!job.text.empty()) return;
    job.text = read_calibration_text(job.files(), files, job.tokens);
    const int64_t wanted = std::exchange(job.tokens, token_count(job.text));
    // A dry run prices the other efforts too.
    if (job.tokens == wanted || job.effort.name != *job.options.effort) return;
    warn(
        "the calibration text has {} tokens of the {} wanted; more would give a better model: --calibration builtin "
        "FILE...",
        format_count(job.tokens), format_count(wanted));
  };

  if (bytes < kQuickBytes && !has_pipe && memory <= job.memory_limit) read();
  job.phases.push_back({.name = job.options.is(cmd::kBuild) ? "" : "read",
                        .detail = format_count(job.tokens) + " tokens",
                        .work = {.waiting = bytes / kBytesPerSecond},
                        .footprint = {memory, memory},
                        .activity = "reading the text",
                        .way_out = "ask for fewer tokens",
                        .run = read});
}

// Sets the window, and returns the tokens to take from each file, or to write.
int64_t size_held_out_text(Job& job) {
  const Options& options = job.options;
  int64_t& context = job.eval_settings.context = *options.context;
  if (options.is(cmd::kBuild) && !options.context && options.max_tokens) {
    context = std::clamp(*options.max_tokens, options.context.traits.least, context);
  }
  if (options.max_tokens && *options.max_tokens < context) {
    fail(ErrorKind::kUsage, "--max-tokens is {}; give at least one window (--context is {})", *options.max_tokens,
         context);
  }
  if (options.max_tokens) return *options.max_tokens;
  if (options.is(cmd::kEval) && (options.text || !options.tasks)) return options.max_tokens.traits.most;
  // Cards share one sample of the shipped text. Scoring a token costs about as much as calibrating on one, so other
  // text gets a share of their number.
  const bool shipped = options.text.files().empty() && (options.text || !job.writer);
  const int64_t most = job.effort.scored_tokens,
                in_all = shipped ? most : std::clamp<int64_t>(job.tokens / 4, 2048, most);
  return std::max(in_all / std::max<int64_t>(std::ssize(*options.text), 1), context);
}

// `texts` are files or the shipped text. Any `written` text comes before them.
void read_held_out(Job& job, const Words& texts, int64_t tokens, const Sequence& written = {}) {
  if (texts.empty() && written.empty() && !job.options.tasks) return;
  TextReader reader(job.files().folder(), job.files().config().vocab);
  const int64_t context = job.eval_settings.context;
  EvalInput& input = job.held_out = {};
  if (!written.empty()) input.add_text("answers by " + job.text_model, written, context, reader.begin_token());
  for (const std::string& file : texts) {
    if (file == kShippedText) {
      input.add_shipped_text(reader, context, tokens);
    } else {
      input.add_text(file, reader.read_start(file, tokens), context, reader.begin_token());
    }
  }
  for (const std::string& file : *job.options.tasks)
    input.add_task(file, reader.tokenizer(), job.options.max_items.number().value_or(kAllTokens));
}

void check_text_is_held_out(const Job& job) {
  for (const std::string& text : job.options.text.files()) {
    for (const std::string& seen : job.options.calibration.files()) {
      if (fs::file_size(text) != fs::file_size(seen) || job.sha256_of(text) != job.sha256_of(seen)) continue;
      fail(ErrorKind::kUsage, "--text {} is also calibration text, which would flatter the build; give other text",
           text);
    }
  }
}

}  // namespace

void get_text(Job& job) {
  const Options& options = job.options;
  job.tokens = wanted_tokens(job);
  if (options.is(Options::kScoring)) {
    check_text_is_held_out(job);
    const int64_t tokens = size_held_out_text(job);
    if (job.writer && !options.text) job.held_out_to_write = tokens - tokens % job.eval_settings.context;
    // A card always has KL.
    const bool only_tasks = options.is(cmd::kEval) && options.tasks && !options.text && !options.update_card;
    read_held_out(job, only_tasks || job.held_out_to_write > 0 ? Words() : *options.text, tokens);
  }
  const int64_t to_write = job.writer && !options.calibration ? job.tokens : 0;
  if (job.tokens > to_write) read_calibration_files(job);
  if (to_write + job.held_out_to_write > 0) {
    job.phases.push_back(writing_phase(job, to_write, job.held_out_to_write,
                                       [&job](const Sequence& text) { read_held_out(job, {}, 0, text); }));
  }
  job.phases.push_back({.run = [&job] { agree_on_text(job); }});
}

}  // namespace bitsmith
