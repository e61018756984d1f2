#include "job/scored_models.h"

#include <algorithm>

#include "format/gguf_set.h"

namespace bitsmith {

ScoredModels::ScoredModels(std::span<const std::string> names) {
  for (const std::string& name : names) {
    models_.push_back({name, is_gguf_path(name) ? fs::path(name) : headers_.emplace_back(name).folder()});
  }
}

int64_t ScoredModels::download_bytes() const {
  int64_t bytes = 0;
  for (const ModelHeaders& headers : headers_) bytes += headers.download_bytes();
  return bytes;
}

int64_t ScoredModels::check(const std::string& teacher_name, const ModelFiles& teacher,
                            const Tokenizer& tokenizer) const {
  int64_t largest = 0;
  for (const NamedModel& model : models_) {
    largest = std::max(largest, open_scored_model(model, teacher_name, teacher, tokenizer)->bytes());
  }
  return largest;
}

void ScoredModels::download(Inputs& inputs) {
  for (NamedModel& model : models_) {
    if (model.path != model.name) inputs.add_model(model.path = resolve_model(model.name));
  }
  headers_.clear();
}

void add_scored_model(Inputs& inputs, const fs::path& model) {
  if (is_gguf_path(model)) {
    const GgufSet gguf(model);
    inputs.add_files(gguf.paths());
  } else {
    inputs.add_model(model);
  }
}

}  // namespace bitsmith
