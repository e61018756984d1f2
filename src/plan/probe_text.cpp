#include "plan/probe_text.h"

#include "base/error.h"
#include "corpus/calibration_text.h"

namespace bitsmith {

ProbeText split_probe_text(std::span<const Sequence> text, int64_t tokens, bool keep_some_to_fit, int64_t most_fitted) {
  int64_t available = 0;
  for (const Sequence& sequence : text) available += std::min<int64_t>(std::ssize(sequence), kProbeWindow);
  const int64_t wanted = std::min(tokens, keep_some_to_fit ? available / 2 : available);
  ProbeText split;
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
  split.fitted.resize(first_tokens(split.fitted, most_fitted).size());
  return split;
}

}  // namespace bitsmith
