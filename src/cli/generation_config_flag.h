#pragma once

#include <array>
#include <optional>
#include <vector>

#include "base/file.h"
#include "cli/generation_flags.h"

namespace bitsmith {

// --use-generation-config. A sampling flag wins over that file even at its default value, so this notes which were
// given.
class GenerationConfigFlag {
 public:
  // Adds the flag, and takes over those of `answer`, which stays as it is until apply().
  void add_to(std::vector<Argument>& arguments, AnswerFlags& answer);
  // The flags that were given.
  void apply(AnswerFlags& answer) const;
  // The same over the model's own settings, if they were asked for.
  void apply_over(const fs::path& folder, AnswerFlags& answer) const;

 private:
  static constexpr double Sampling::* kNumbers[] = {&Sampling::temperature,
                                                    &Sampling::top_p,
                                                    &Sampling::min_p,
                                                    &Sampling::repetition_penalty,
                                                    &Sampling::presence_penalty,
                                                    &Sampling::frequency_penalty};

  bool given_ = false;
  std::array<std::optional<double>, std::size(kNumbers)> numbers_;
  std::optional<int> top_k_;
  std::optional<int64_t> max_tokens_;
};

}  // namespace bitsmith
