#pragma once

#include <deque>

#include "checkpoint/inputs.h"
#include "eval/scored_model.h"
#include "hub/hub.h"

namespace bitsmith {

// Finished models that a job scores: folders, hub names or GGUF files. At first only their headers are there.
class ScoredModels {
 public:
  explicit ScoredModels(std::span<const std::string> names);

  const std::vector<NamedModel>& models() const { return models_; }
  int64_t download_bytes() const;
  // Opens each, so that one which is not the teacher's is refused now. Returns the size of the largest.
  int64_t check(const std::string& teacher_name, const ModelFiles& teacher, const Tokenizer& tokenizer) const;
  // Adds what it fetched to `inputs`.
  void download(Inputs& inputs);

 private:
  std::vector<NamedModel> models_;
  std::deque<ModelHeaders> headers_;
};

// A folder, or every part of a GGUF file. A hub name is passed over.
void add_scored_model(Inputs& inputs, const fs::path& model);

}  // namespace bitsmith
