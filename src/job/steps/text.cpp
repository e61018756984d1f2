#include "base/error.h"
#include "base/units.h"
#include "corpus/calibration_text.h"
#include "corpus/text_sample.h"
#include "job/steps/steps.h"
#include "job/text_model.h"

namespace bitsmith {

namespace {

constexpr int64_t kUsualHeldOutTokens = 8192;

int64_t wanted_tokens(const Job& job) {
  if (job.calibrates)
    return job.options.calibration_tokens.number().value_or(default_calibration_tokens(job.files().config()));
  // Files cost nothing to read, and a probe scores only the start of each piece.
  return job.plans() ? *job.options.probe_tokens * (job.options.calibration ? 4 : 1) : 0;
}

// Small files are read at once, so that the job is priced by the tokens that they hold.
void read_calibration_files(Job& job) {
  constexpr double kBytesPerSecond = 20e6, kQuickBytes = 100e6;
  const Words& files = *job.options.calibration;
  double bytes = 0;
  for (const std::string& file : files)
    bytes += fs::is_regular_file(file) ? static_cast<double>(fs::file_size(file)) : 0;
  const int64_t memory = MemoryModel(job.files()).opening + sampling_memory_bytes(job.tokens);
  const auto read = [&job, &files] {
    if (job.text.empty()) job.tokens = token_count(job.text = read_calibration_text(job.files(), files, job.tokens));
  };
  const bool has_pipe = !std::ranges::all_of(files, [](const std::string& file) { return fs::is_regular_file(file); });
  if (bytes < kQuickBytes && !has_pipe && memory <= job.memory_limit) read();
  job.phases.push_back({job.options.is(cmd::kBuild) ? "" : "read",
                        format_count(job.tokens) + " tokens",
                        {.waiting = bytes / kBytesPerSecond},
                        {memory, memory},
                        0,
                        "reading the text",
                        "ask for fewer tokens",
                        read});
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
  if (options.is(cmd::kEval))
    return options.text ? options.max_tokens.traits.most : std::max(kUsualHeldOutTokens, context);
  // Scoring a token costs about as much as calibrating on one, so the evaluation gets a share of their number.
  const int64_t in_all = std::clamp<int64_t>(job.tokens / 4, 2048, kUsualHeldOutTokens);
  return std::max(in_all / std::max<int64_t>(std::ssize(*options.text), 1), context);
}

// `written` takes the place of files.
void read_held_out(Job& job, int64_t tokens, const Sequence& written = {}) {
  TextReader reader(job.files().folder(), job.files().config().vocab);
  const int64_t context = job.eval_settings.context;
  job.held_out = {};
  if (!written.empty()) {
    job.held_out.add_text(job.calibrates ? "answers by " + job.text_model : "the teacher's own text", written, context,
                          reader.begin_token());
  }
  for (const std::string& file : *job.options.text)
    job.held_out.add_text(file, reader.read_start(file, tokens), context, reader.begin_token());
  for (const std::string& file : *job.options.tasks)
    job.held_out.add_task(file, reader.tokenizer(), job.options.max_items.number().value_or(kAllTokens));
}

void check_text_is_held_out(const Job& job) {
  for (const std::string& text : *job.options.text) {
    for (const std::string& seen : *job.options.calibration) {
      if (job.options.dry_run ? !is_same_file(text, seen) : job.file_hashes.at(text) != job.file_hashes.at(seen))
        continue;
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
    if (options.text || options.tasks) read_held_out(job, tokens);
    if (!options.text && (options.is(cmd::kBuild) || !options.tasks))
      job.held_out_to_write = tokens - tokens % job.eval_settings.context;
  }
  if (job.tokens > 0 && options.calibration) read_calibration_files(job);
  const int64_t to_write = options.calibration ? 0 : job.tokens;
  if (to_write + job.held_out_to_write == 0) return;
  job.phases.push_back(writing_phase(job, to_write, job.held_out_to_write,
                                     [&job](const Sequence& text) { read_held_out(job, 0, text); }));
}

}  // namespace bitsmith
