#pragma once

#include "corpus/own_text.h"
#include "corpus/writing_budget.h"
#include "workflow/phase_costs.h"

namespace bitsmith {

// Writes the text that `build` was not given: by a quick 4-bit build of the source, or by the model of --writer.
class BuildWriter {
 public:
  // A count of 0 means that such text was given. A max_memory of 0 is the machine's.
  BuildWriter(const Source& source, const std::optional<std::string>& writer, int64_t calibration_tokens,
              int64_t held_out_tokens, int64_t max_memory, Backend& backend);

  bool is_needed() const { return calibration_.total_tokens + held_out_.total_tokens > 0; }
  int64_t download_bytes() const { return other_ ? other_->download_bytes() : 0; }
  void download(Inputs& inputs);
  // It is an error, which names the ways out, if the writer does not fit in memory.
  PhaseCost cost(PhaseCosts& costs) const;
  // For the card.
  std::string description() const;

  struct Text {
    std::vector<Sequence> calibration, held_out;  // answers to two sets of prompts that share none
  };
  // The 4-bit build lies in `folder` meanwhile.
  Text write(const fs::path& folder, const fs::path& cache_folder);

 private:
  const ModelFiles& shapes() const { return other_ ? other_->files() : source_.files(); }
  int64_t weight_bytes() const;
  WritingBudget budget(const OwnTextOptions& options) const;

  const Source& source_;
  std::optional<Source> other_;
  OwnTextOptions calibration_, held_out_;
  int64_t max_memory_;
  Backend& backend_;
};

}  // namespace bitsmith
