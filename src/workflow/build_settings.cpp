#include "workflow/build_settings.h"

#include <algorithm>
#include <locale>
#include <sstream>

#include "base/error.h"
#include "base/units.h"
#include "eval/evaluation_report.h"
#include "store/paths.h"
#include "workflow/provenance.h"

namespace bitsmith {

namespace {

std::string with_target(std::string pattern, const std::string& target) {
  for (size_t place = 0; (place = pattern.find("{}", place)) != std::string::npos; place += target.size()) {
    pattern.replace(place, 2, target);
  }
  return pattern;
}

double parse_bits_per_weight(const std::string& text) {
  std::istringstream stream(text);
  stream.imbue(std::locale::classic());
  if (double bits = 0; stream >> bits && stream.eof()) return bits;
  fail(ErrorKind::kUsage, "--target-bpw: '{}' is not a number; write it like 4.5, with spaces between several", text);
}

void check_targets(const BuildJob& job, size_t count) {
  if (job.target_sizes.empty() == job.target_bits_per_weight.empty()) {
    fail(ErrorKind::kUsage, "give one of --target-size and --target-bpw, such as --target-bpw 4.5");
  }
  if (count > kMaxBuildTargets)
    fail(ErrorKind::kUsage, "{} targets were given; give at most {}", count, kMaxBuildTargets);
  const auto require_placeholder = [&](const char* flag, const std::string& value) {
    if (count == 1 || value.empty() || value.find("{}") != std::string::npos) return;
    fail(ErrorKind::kUsage, "{0} {1}: several targets need {{}} in it, to stand for each; write {0} '{1}-{{}}'", flag,
         value);
  };
  require_placeholder("--output", job.model.output);
  require_placeholder("--repo", job.model.repo.value_or(""));
}

void check_text_is_held_out(const BuildJob& job) {
  for (const std::string& text : job.text) {
    for (const std::string& seen : job.model.calibration) {
      if (!is_same_text_file(text, seen)) continue;
      fail(ErrorKind::kUsage, "--text {} is also calibration text, which would flatter the build; give other text",
           text);
    }
  }
}

}  // namespace

std::vector<std::string> all_text_files(const BuildJob& job) {
  std::vector<std::string> files = job.model.calibration;
  files.insert(files.end(), job.text.begin(), job.text.end());
  return files;
}

std::vector<Rung> make_rungs(const BuildJob& job) {
  const std::vector<std::string>& targets = job.target_sizes.empty() ? job.target_bits_per_weight : job.target_sizes;
  check_targets(job, targets.size());
  if (job.writer && !job.model.calibration.empty() && !job.text.empty()) {
    fail(ErrorKind::kUsage, "--writer has nothing to write, with both --calibration and --text; leave one of them out");
  }
  std::vector<Rung> rungs;
  for (std::string target : targets) {
    std::erase(target, ' ');
    if (std::ranges::count(rungs, target, &Rung::target) > 0) {
      fail(ErrorKind::kUsage, "the target {} was given twice; give each once", target);
    }
    QuantizeJob one = job.model;
    one.method = "calibrated";
    one.output = with_target(one.output, target);
    if (one.repo) one.repo = with_target(*one.repo, target);
    if (job.target_sizes.empty()) {
      one.target_bits_per_weight = parse_bits_per_weight(target);
    } else {
      one.target_bytes = parse_size(target, "--target-size");
    }
    for (const std::string& model : job.compare) {
      if (one.output.empty() || !fs::is_directory(model) || !lies_in(one.output, model)) continue;
      fail(ErrorKind::kUsage, "--output {} lies in {}, which is only compared; write somewhere else", one.output,
           model);
    }
    rungs.push_back({target, one, QuantizeSettings(one)});
  }
  check_eval_settings(proof_settings(job, 0));
  for (const std::string& file : all_text_files(job)) {
    if (!fs::exists(file) || fs::is_regular_file(file) || fs::is_directory(file)) continue;
    fail(ErrorKind::kUsage, "{} is a pipe, which the card cannot name and a rerun cannot read; save it to a file",
         file);
  }
  check_text_is_held_out(job);
  return rungs;
}

EvalSettings proof_settings(const BuildJob& job, int64_t calibration_tokens) {
  // Scoring a token costs about as much as calibrating on one, so the proof gets a share of their number.
  constexpr int64_t kShare = 4, kLeast = 2048;
  EvalSettings settings{.text_files = job.text, .max_tokens = job.max_tokens};
  constexpr int64_t kShortestWindow = 4;
  settings.context =
      job.context.value_or(std::clamp(job.max_tokens.value_or(settings.context), kShortestWindow, settings.context));
  const int64_t in_all = std::clamp(calibration_tokens / kShare, kLeast, kDefaultOwnTextTokens);
  const int64_t each = in_all / std::max<int64_t>(std::ssize(job.text), 1);
  if (!job.max_tokens) settings.max_tokens = std::max(each, settings.context);
  return settings;
}

std::string public_model_name(const std::string& model) {
  const std::optional<HubSnapshot> snapshot = fs::is_directory(model) ? hub_snapshot(model) : std::nullopt;
  return snapshot ? snapshot->name : published_name(model);
}

std::vector<std::string> build_command(const BuildJob& job, const Rung& rung, const Source& source) {
  QuantizeJob flags = rung.job;
  flags.method.reset();
  flags.target_bytes.reset();
  flags.target_bits_per_weight.reset();
  std::vector<std::string> words = quantize_command(flags, source);
  words[1] = "build";
  words.insert(words.end(), {job.target_sizes.empty() ? "--target-bpw" : "--target-size", rung.target});
  if (job.writer) {
    const std::string folders[] = {job.model.source, job.model.adapter.value_or("")};
    const bool local = fs::is_directory(*job.writer) && !hub_snapshot(*job.writer);
    words.insert(words.end(),
                 {"--writer", local ? published_path(*job.writer, folders) : public_model_name(*job.writer)});
  }
  if (!job.text.empty()) words.emplace_back("--text");
  for (const std::string& file : job.text) words.push_back(published_path(file, all_text_files(job)));
  if (job.max_tokens) words.insert(words.end(), {"--max-tokens", std::to_string(*job.max_tokens)});
  if (job.context) words.insert(words.end(), {"--context", std::to_string(*job.context)});
  return words;
}

}  // namespace bitsmith
