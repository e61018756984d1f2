#include "plan/saved_sensitivity.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/units.h"
#include "plan/probe_budget.h"
#include "plan/sensitivity.h"
#include "store/result_cache.h"

namespace bitsmith {

namespace {

struct SplitText {
  std::vector<Sequence> scored, fitted;
};

// Scores the starts of sequences that are spread over the text, and leaves the others to fit on.
SplitText split_text(std::span<const Sequence> text, int64_t tokens, bool keep_some_to_fit) {
  int64_t available = 0;
  for (const Sequence& sequence : text) available += std::min<int64_t>(std::ssize(sequence), kProbeWindow);
  const int64_t wanted = std::min(tokens, keep_some_to_fit ? available / 2 : available);
  SplitText split;
  int64_t passed = 0;
  int64_t taken = 0;
  for (const Sequence& sequence : text) {
    const int64_t length = std::min<int64_t>({std::ssize(sequence), kProbeWindow, wanted - taken});
    if (length >= 2 && taken * available <= passed * wanted) {
      split.scored.emplace_back(sequence.begin(), sequence.begin() + length);
      taken += length;
    } else {
      split.fitted.push_back(sequence);
    }
    passed += std::min<int64_t>(std::ssize(sequence), kProbeWindow);
  }
  if (split.scored.empty())
    fail(ErrorKind::kInput, "the calibration text is too short to measure on; give --calibration more text");
  if (split.fitted.empty()) split.fitted = split.scored;
  return split;
}

}  // namespace

CalibrationRequest plan_text_request(const PlanSettings& settings) {
  CalibrationRequest request = settings.calibration;
  // Files cost nothing to read, and only the start of each sequence is scored.
  if (settings.method != Method::kCalibrated) request.tokens = settings.tokens * (request.files.empty() ? 1 : 4);
  return request;
}

SavedSensitivity find_or_measure(const ModelFiles& source, std::span<const TensorChoice> trials,
                                 const PlanSettings& settings, std::span<const Sequence> text, Backend& backend) {
  const std::string identity = model_identity(source.folder());
  std::vector<Sequence> read;
  if (text.empty()) text = read = calibration_text(source, plan_text_request(settings), backend, settings.cache_folder);

  const ResultCache cache(settings.cache_folder);
  const std::string key =
      fmt::format("sensitivity {} {} {} {} {} {} {} {}", identity, backend.name(), text_fingerprint(text),
                  method_name(settings.method), dtype_name(trials.front().type), trials.front().spec.value().bits,
                  settings.tokens, settings.max_probes.value_or(0));
  if (const auto saved = cache.load_bytes(key)) {
    const std::string place = settings.cache_folder.string();
    note("Using the saved measurements from {}", place);
    return {parse_measurements(parse_json(*saved, place), place), true};
  }
  const SplitText split = split_text(text, settings.tokens, settings.method == Method::kCalibrated);
  note("Measuring {} tensors on {} tokens", trials.size(), format_count(token_count(split.scored)));
  const ProbeText parts{split.scored, first_tokens(split.fitted, fitted_tokens(source.config(), token_count(text)))};
  const ProbeOptions options{settings.max_probes, settings.calibration.max_memory, {cache, "unfinished " + key}};
  SavedSensitivity result{measure_sensitivity(source, trials, parts, options, backend)};
  cache.save_bytes(key, dump_json(measurements_json(result.measurements)));
  return result;
}

}  // namespace bitsmith
